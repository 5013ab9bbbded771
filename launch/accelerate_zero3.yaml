# For resources.launch_config. sweeper reads the sharding and offload here; the spec gives devices and precision.
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none   # cpu is offload: optimizer
  offload_param_device: none       # cpu is offload: all
