"""Whether a model gives packed examples the losses that they have alone."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sweeper.data.tokens.token_files import Tokens
from sweeper.training import failures
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.objectives import sft


def keeps_packed_examples_apart(model: Any, head: Any, collator: Collator, vocabulary: int) -> bool:
    """Tries packing. Some architectures ignore `position_ids`, and then examples attend to each other."""
    leader, other_leader, follower = _made_up_examples(vocabulary)
    collator = replace(collator, rotary_border=None)
    pack = replace(collator, packing=True)
    moved = pack([leader, follower])
    moved.inputs["position_ids"][0, -1] += 3

    def followers_losses(batch: Batch) -> torch.Tensor:
        return sft.losses(model, head, batch)[len(leader.ids) - 1 :]

    try:
        with torch.no_grad():
            packed = followers_losses(pack([leader, follower]))
            behind_other = followers_losses(pack([other_leader, follower]))
            alone = sft.losses(model, head, collator([follower]))
            heeds_positions = moved.blocks is None or not packed.equal(followers_losses(moved))
    except (TypeError, AttributeError, RuntimeError) as error:
        # It takes no `position_ids`, has an attention of its own, or has a layer that the kernel refuses.
        if failures.kind_of(error) == "memory":
            raise
        print(f"This model cannot run a packed row: {error!r}", flush=True)
        return False
    # The same shapes round alike, so any difference between the first two is a leak, even in 16 bits.
    leaks = not torch.allclose(packed, behind_other, rtol=0, atol=1e-5)
    return heeds_positions and not leaks and torch.allclose(packed, alone, rtol=0.05, atol=0.05)


def _made_up_examples(vocabulary: int) -> list[Tokens]:
    """Returns two longer examples and a shorter one. All three begin alike, and part at the same token."""
    random = np.random.RandomState(0)
    start = random.randint(vocabulary, size=2)
    examples = []
    for remainder, length in enumerate((6, 6, 4)):
        ids = np.append(start, random.randint(vocabulary // 3, size=length) * 3 + remainder)
        examples.append(Tokens(ids, np.ones(len(ids), bool), 0))
    return examples
