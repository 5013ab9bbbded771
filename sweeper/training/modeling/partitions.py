"""Reads and changes parameters that ZeRO-3 may have partitioned."""

import contextlib
from typing import Any


def gathered(parameters: list[Any], partitioned: bool) -> contextlib.AbstractContextManager[Any]:
    """Makes the parameters whole for a moment. Rank 0's changes to them are kept."""
    if not partitioned:
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters, modifier_rank=0)


def whole_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def whole_size(parameter: Any) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))
