# For resources.launch_config. sweeper reads the sharding and offload here; the spec gives devices and precision.
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_offload_params: false   # true is offload: all
