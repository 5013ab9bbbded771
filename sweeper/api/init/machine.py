"""What a first spec is sized for."""

from sweeper.launchers.devices import Gpu, GpusUnknown, visible_gpus

GPU_BUDGET = 8  # in full trials


def gpus_here() -> list[Gpu] | None:
    """Returns this machine's GPUs, or None if nvidia-smi fails, as on a login node."""
    try:
        return visible_gpus()
    except GpusUnknown:
        return None
