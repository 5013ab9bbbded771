"""Whether a model gives packed examples the losses that they have alone."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens.token_files import Tokens
from sweeper.training.batching.collator import Collator
from sweeper.training.objectives import sft


def keeps_packed_examples_apart(model: Any, head: Any, collator: Collator, vocabulary: int) -> bool:
    """Tries it: some architectures ignore `position_ids`, and then examples attend to each other."""
    random = np.random.RandomState(0)
    start = random.randint(vocabulary, size=2)
    first, other, second = (
        Tokens(np.append(start, random.randint(vocabulary // 3, size=size) * 3 + kind), np.ones(2 + size, bool), 0)
        for kind, size in enumerate((6, 6, 4))  # all three begin alike, and part at the same token
    )
    collator = replace(collator, rotary_border=None)
    packed = replace(collator, packing=True)
    batch, beside_other, moved = (packed([lead, second]) for lead in (first, other, first))
    moved.inputs["position_ids"][0, -1] += 3
    try:
        with torch.no_grad():
            found, found_beside_other = (sft.losses(model, head, each)[7:] for each in (batch, beside_other))
            alone = sft.losses(model, head, collator([second]))
            heeds_positions = batch.blocks is None or not found.equal(sft.losses(model, head, moved)[7:])
    except (TypeError, AttributeError) as error:  # it takes no `position_ids`, or has an attention of its own
        print(f"This model cannot run a packed row: {error!r}", flush=True)
        return False
    # The same shapes round alike, so any difference between the first two is a leak, even in 16 bits.
    leaks = not torch.allclose(found, found_beside_other, rtol=0, atol=1e-5)
    return heeds_positions and not leaks and torch.allclose(found, alone, rtol=0.05, atol=0.05)
