"""The loss that overwrites its logits equals transformers' own, whatever a model does to them last."""

import numpy as np
import pytest

from sweeper.data.tokens import Tokens
from tests.support import reference, tiny


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"head_dim": 16, "final_logit_softcapping": 2.0}),
        ("cohere", {"logit_scale": 300.0}),  # far beyond where `exp` overflows
        ("granite", {"logits_scaling": 4.0}),
    ],
)
def test_the_loss_and_every_gradient_match_with_capped_and_scaled_logits(kind, changes):
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.objectives import sft

    model = tiny.in_memory(kind, **changes)
    ids, weights = list(range(10, 22)), list(model.parameters())
    expected = reference.summed_loss(model, {"input_ids": ids, "labels": [-100] * 5 + ids[5:]})[0]

    batch = Collator(0, torch.device("cpu"))([Tokens(np.array(ids), np.arange(len(ids)) >= 5, 5)])
    found = sft.losses(model, model.get_output_embeddings(), batch).sum()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    for one, other in zip(*(torch.autograd.grad(loss, weights) for loss in (found, expected)), strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm()
