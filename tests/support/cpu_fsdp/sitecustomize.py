"""Makes accelerate run FSDP2 on the CPU, where it would silently choose DDP. It touches private state: tests only."""

import os

if "RANK" in os.environ:
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    original = AcceleratorState.__init__

    def keep_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = keep_fsdp
elif "SWEEPER_ATTEMPT" not in os.environ:  # a driver, which would refuse
    from sweeper.spec.strategies import Strategy

    Strategy.needs_gpus = False
