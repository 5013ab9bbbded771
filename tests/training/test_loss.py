"""The loss equals transformers' own, whole or in chunks, whatever a model does to its logits last."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from sweeper.data.tokens.token_files import Tokens
from tests.support import reference, tiny
from tests.support.commands import ROOT


def collator_for(model, **changes):
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.kernels import logits

    collator = Collator(0, torch.device("cpu"))
    collator.logits = replace(logits.probe(model, model, collator), **changes)
    return collator


def loss_of(model, collator, ids, prompt=5):
    from sweeper.training.objectives import sft

    batch = collator([Tokens(np.array(ids), np.arange(len(ids)) >= prompt, prompt)])
    return sft.losses(model, model.get_output_embeddings(), batch).sum()


def assert_is_transformers_own(model, collator):
    import torch

    ids, weights = list(range(10, 22)), [weight for weight in model.parameters() if weight.requires_grad]
    expected = reference.summed_loss(model, {"input_ids": ids, "labels": [-100] * 5 + ids[5:]})[0]
    found = loss_of(model, collator, ids)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    for one, other in zip(*(torch.autograd.grad(loss, weights) for loss in (found, expected)), strict=True):
        assert (one - other).norm() <= 1e-4 * other.norm()


@pytest.mark.parametrize("chunk", [3, 100])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"head_dim": 16, "final_logit_softcapping": 2.0}),
        ("cohere", {"logit_scale": 300.0}),  # far beyond where `exp` overflows
        ("granite", {"logits_scaling": 4.0}),
        ("llama", {"logit_scale": 3.0}),  # a setting that this model ignores
    ],
)
def test_the_loss_and_every_gradient_match_with_capped_and_scaled_logits(kind, changes, chunk):
    model = tiny.in_memory(kind, **changes)
    collator = collator_for(model, chunk=chunk)
    assert collator.logits.finish is not None
    assert_is_transformers_own(model, collator)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["q_proj"], "trainable_token_indices": [11, 20]}],
    ids=["an adapter", "trained tokens"],
)
def test_chunks_reach_what_trains_in_the_output_layer(options):
    import peft

    config = peft.LoraConfig(init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny.in_memory("llama", tie_word_embeddings=True), config)
    assert_is_transformers_own(model, collator_for(model, chunk=3))


def test_a_model_that_does_something_unknown_to_its_logits_is_left_to_do_it():
    model = tiny.in_memory("gemma2", head_dim=16, final_logit_softcapping=2.0)
    model.config.get_text_config = lambda **_: None  # hides the cap from us, not from the model
    collator = collator_for(model, chunk=3)
    del model.config.get_text_config
    assert collator.logits.finish is None
    assert_is_transformers_own(model, collator)


PEAKS = """
import torch
from sweeper.training import memory
from sweeper.training.kernels import cpu
from tests.training.test_loss import collator_for, loss_of, tiny

model, device = tiny.in_memory("llama", vocab_size=262_144, hidden_size=40, head_dim=8), torch.device("cpu")
collator = collator_for(model)
for prepare in (lambda: None, cpu.keep_freed_memory):
    prepare()
    for targets in (256, 256, 1024):
        memory.reset_peak(device)
        loss_of(model, collator, list(range(targets + 1)), prompt=1).backward()
        print(memory.peak_bytes(device) // 2**20)
"""


@pytest.mark.recipes
def test_with_a_262k_vocabulary_the_peak_memory_does_not_grow_with_the_targets():
    said = subprocess.run([sys.executable, "-c", PEAKS], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    _, few, many, _, few_kept, many_kept = map(int, said.split()[-6:])
    assert many < few + 32 and many_kept < few_kept + 32  # the further targets' logits take 768 MiB
