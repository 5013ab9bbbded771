"""Says when an export must be in 32 bits, whatever its study ran in."""

from sweeper.spec.objectives import REGRESSION
from sweeper.spec.settings import Spec

REASON = "16 bits would round its answers to three digits"


def needs_fp32(spec: Spec, is_encoder: bool) -> bool:
    """Tells whether it is a regression that would answer worse in the labels' unit than it did in standard units.

    An encoder's answers have the labels' mean added back, and fp16 ends at 65,504. A decoder's are only scaled.
    """
    dtype = spec.built_in()[0].dtype
    return spec.train.task is REGRESSION and (dtype == "fp16" or (dtype == "bf16" and is_encoder))
