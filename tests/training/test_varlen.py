"""Packed rows through torch's `varlen_attn`, with a CPU version of the GPU's kernel behind it."""

import numpy as np
import pytest

from sweeper.data.tokens.token_files import Tokens
from tests.support import reference, tiny
from tests.training.test_packing import SEQUENCES


@pytest.fixture
def kernel_calls(monkeypatch):
    from sweeper.training.kernels import varlen
    from tests.support.in_ranks import cpu_flash

    cpu_flash.register()
    calls, kernel = [], varlen.varlen_attn
    monkeypatch.setattr(varlen, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(varlen, "varlen_attn", lambda *given, **more: calls.append(more) or kernel(*given, **more))
    return calls


@pytest.mark.parametrize("sequences", [SEQUENCES, SEQUENCES[:1]], ids=["shared beginnings", "one example"])
@pytest.mark.parametrize(
    ("kind", "changes", "windows"),
    [
        ("llama", {}, [-1, -1]),
        (
            "gemma3_text",
            {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
            [4, -1],
        ),
        ("llama", {"head_dim": 12}, []),  # which the kernel does not take
        (
            "llama4_text",
            {
                "head_dim": 16,
                "attention_chunk_size": 5,
                "no_rope_layers": [1, 0],
                "moe_layers": [],
                "intermediate_size_mlp": 64,
            },
            [-1],
        ),
    ],
)
def test_losses_and_gradients_are_those_of_each_example_alone(kernel_calls, kind, changes, windows, sequences):
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.objectives import sft

    model = tiny.in_memory(kind, **changes)
    examples = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in sequences]
    alone = sum(reference.summed_loss(model, example)[0] for example in examples)
    collator = Collator(0, torch.device("cpu"), packing="auto", varlen=True)
    batch = collator([Tokens(np.array(ids), np.arange(len(ids)) > 0, 1) for ids in sequences])
    packed = sft.losses(model, model.lm_head, batch).sum()
    assert [call["window_size"] for call in kernel_calls] == [(window, 0) for window in windows]
    torch.testing.assert_close(packed, alone, rtol=1e-5, atol=1e-4)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, alone))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_under_autocast_the_kernel_gets_16_bits_though_the_layers_before_it_give_32(monkeypatch):
    import torch

    from sweeper.training.batching.packing import pack
    from sweeper.training.kernels import varlen

    monkeypatch.setattr(varlen, "varlen_attn", lambda *given, **_: {states.dtype for states in given[:3]})
    borders = varlen.Borders.of(pack([np.arange(3)], share=True), torch.device("cpu"))
    with torch.autocast("cpu", torch.bfloat16):
        assert varlen.attend(*torch.ones(3, 3, 2, 8), borders, 3, None, None) == {torch.bfloat16}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [None, "a window that is one too long", "no gradient for keys", "cannot run"])
def test_a_kernel_is_used_only_if_it_gives_the_results_of_plain_attention(kernel_calls, monkeypatch, fault, dtype):
    import torch

    from sweeper.training.kernels import varlen
    from sweeper.training.kernels.varlen_check import varlen_works

    kernel = varlen.varlen_attn

    def faulty(query, key, *given, window_size, **more):
        if fault == "cannot run":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        if fault == "no gradient for keys":
            key = key.detach() + 0 * key
        if fault == "a window that is one too long" and window_size[0] > 0:
            window_size = (window_size[0] + 1, 0)
        return kernel(query, key, *given, window_size=window_size, **more)

    monkeypatch.setattr(varlen, "varlen_attn", faulty)
    assert varlen_works(tiny.in_memory("llama").config, getattr(torch, dtype), torch.device("cpu")) == (fault is None)
