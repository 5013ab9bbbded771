"""A packed row with fused adapters gives the losses and gradients of plain PEFT on one example at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.data.tokens.token_files import Tokens
from sweeper.training.batching.packing import pack
from tests.support import reference, tiny

SYSTEM = list(range(10, 22))
# Longest first. Some share a beginning, one is the beginning of another, and two are the same.
SEQUENCES = [[*SYSTEM, 5, 6, 7, 8], [*SYSTEM, 5, 9, 3], [*SYSTEM, 5, 9, 3], [*SYSTEM, 5], [40, 11, 12, 13], [10, 30]]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8), st.booleans())
def test_a_row_holds_each_example_and_with_sharing_each_beginning_once(sequences, share):
    row = pack([np.array(ids) for ids in sequences], share)
    for ids, sources in zip(sequences, row.sources, strict=True):
        assert row.ids[sources[: len(ids)]].tolist() == ids
        assert row.positions[sources[: len(ids)]].tolist() == list(range(len(ids)))
    beginnings = [tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))]
    assert len(row.ids) == len(set(beginnings) if share else beginnings)
    assert row.sources.ravel()[row.places].tolist() == list(range(len(row.ids)))


@pytest.mark.parametrize(
    ("kind", "changes", "attention", "checkpointing"),
    [
        ("mistral", {}, "sdpa", False),
        ("mistral", {"sliding_window": 5}, "sdpa", True),
        ("mistral", {"sliding_window": 5}, "eager", False),
        ("llama", {"attention_bias": True}, "sdpa", True),
        ("gpt2", {}, "sdpa", False),
    ],
)
def test_losses_and_gradients_are_those_of_each_example_alone(tmp_path, kind, changes, attention, checkpointing):
    import peft
    import torch
    import transformers

    from sweeper.training.batching.collator import Collator
    from sweeper.training.kernels.layers import fuse_adapters
    from sweeper.training.kernels.packing_check import keeps_packed_examples_apart
    from sweeper.training.modeling.recomputing import checkpoint_activations
    from sweeper.training.objectives import sft

    folder = tiny.build_model(kind, tmp_path, **changes)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    alone = torch.stack(
        [reference.summed_loss(model, {"input_ids": ids, "labels": [-100, *ids[1:]]})[0] for ids in SEQUENCES]
    )
    expected = torch.autograd.grad(alone.sum(), trained)

    fuse_adapters(model)
    if checkpointing:
        checkpoint_activations(base, share=0.5)
        assert [layer.gradient_checkpointing for layer in base.model.layers] == [True, False]
    collator, head = Collator(0, torch.device("cpu"), packing=True, attention=attention), base.get_output_embeddings()
    assert keeps_packed_examples_apart(model, head, collator, 100)
    batch = collator([Tokens(np.array(ids), np.arange(len(ids)) > 0, 1) for ids in SEQUENCES])
    assert batch.inputs["input_ids"].shape == (1, 19 if attention == "sdpa" else 59)
    losses = torch.zeros(len(SEQUENCES)).index_add(0, batch.owners, sft.losses(model, head, batch))
    torch.testing.assert_close(losses, alone, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), trained), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "sizes", "apart"),
    [
        ("qwen3", {"head_dim": 16}, True),
        ("gemma3_text", {"head_dim": 16, "sliding_window": 4}, True),
        ("phi3", {"pad_token_id": 0}, True),
        ("mixtral", {}, True),
        ("gpt_neox", {}, True),
        ("falcon", {}, True),
        ("bloom", {}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),  # its convolutions run along the row
    ],
)
def test_only_an_architecture_that_keeps_examples_apart_is_packed(kind, sizes, apart):
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.kernels.packing_check import keeps_packed_examples_apart
    from sweeper.training.objectives import sft

    model = tiny.in_memory(kind, **sizes).eval()
    collator = Collator(0, torch.device("cpu"), attention=model.config._attn_implementation)
    collator.packing = keeps_packed_examples_apart(model, model.get_output_embeddings(), collator, 100)
    assert collator.packing == apart
    batch = collator([Tokens(np.array(ids), np.arange(len(ids)) > 0, 1) for ids in SEQUENCES])
    found = sft.losses(model, model.get_output_embeddings(), batch).mean().item()
    examples = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in SEQUENCES]
    assert found == pytest.approx(reference.score(model, examples), abs=1e-5)


def test_a_model_that_numbers_the_row_itself_is_not_packed():
    import torch
    import transformers

    from sweeper.training.batching.collator import Collator
    from sweeper.training.kernels.packing_check import keeps_packed_examples_apart

    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=100)
    model, collator = transformers.GPT2LMHeadModel(config).eval(), Collator(0, torch.device("cpu"))
    assert keeps_packed_examples_apart(model, model.lm_head, collator, 100)
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    model.transformer.wpe.weight.data *= 0.1  # too small an error to tell from rounding in 16 bits
    assert not keeps_packed_examples_apart(model, model.lm_head, collator, 100)
