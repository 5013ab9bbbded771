"""The CPU's bf16 attention, against transformers' own in 64 bits."""

from types import SimpleNamespace

import pytest


@pytest.mark.parametrize("key_heads", [6, 2])
@pytest.mark.parametrize(
    ("queries", "masking", "options"),
    [
        (7, None, {}),
        (7, None, {"scaling": 0.1}),
        (7, None, {"is_causal": False}),
        (1, None, {}),  # one step of generation
        (7, "window", {}),
        (3, "added", {}),
    ],
)
def test_outputs_and_gradients_agree_to_the_rounding_of_bf16(key_heads, queries, masking, options):
    import torch
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from sweeper.training.kernels.attention import take_over_sdpa

    torch.manual_seed(0)
    shapes = [(2, queries, 6, 16), (2, 7, key_heads, 16), (2, 7, key_heads, 8)]
    states = [torch.randn(shape).bfloat16().transpose(1, 2) for shape in shapes]
    masks = {"window": torch.ones(1, 1, 7, 7).tril().triu(-2).bool(), "added": torch.randn(2, 1, 3, 7).bfloat16()}
    module, upstream = SimpleNamespace(num_key_value_groups=6 // key_heads), torch.randn(2, queries, 6, 8)

    def results(attend, dtype):
        inputs = [state.to(dtype).requires_grad_() for state in states]
        mask = masks["added"].to(dtype) if masking == "added" else masks.get(masking)
        output, _ = attend(module, *inputs, mask, **options)
        assert output.dtype == dtype
        return [tensor.double() for tensor in (output, *torch.autograd.grad((output * upstream).sum(), inputs))]

    take_over_sdpa()
    expected = results(sdpa_attention_forward, torch.float64)
    torch.testing.assert_close(results(ALL_ATTENTION_FUNCTIONS["sdpa"], torch.bfloat16), expected, rtol=0.02, atol=0.03)


def test_dropout_drops_its_share_of_the_weights_and_scales_the_rest():
    import torch
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from sweeper.training.kernels.attention import take_over_sdpa

    take_over_sdpa()
    torch.manual_seed(0)
    ones = torch.ones(4000, 1, 1, 1, dtype=torch.bfloat16)
    output, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](None, ones, ones, ones, None, dropout=0.75)
    assert output.unique().tolist() == [0, 4] and output.float().mean().item() == pytest.approx(1, abs=0.1)
