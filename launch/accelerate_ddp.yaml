# For resources.launch_config. sweeper reads the sharding and offload here; the spec gives devices and precision.
distributed_type: MULTI_GPU
