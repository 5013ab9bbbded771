"""Batched answers are those of transformers' `generate` for each prompt alone."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import tiny

STOPS = list(range(1, 9))  # so that answers end at many lengths
PROMPTS = [np.random.RandomState(n).randint(9, 100, 2 + n % 11) for n in range(20)]


def alone(model, prompts, most):
    import torch

    options = {"do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
    made = (model.generate(torch.tensor(ids)[None], max_new_tokens=most(ids), **options) for ids in prompts)
    return [tokens[0, len(ids) :].tolist() for ids, tokens in zip(prompts, made, strict=True)]


def batched(model, prompts, batch_size=8, ranks=1, border=None):
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.evaluation.generation import AnswerDecoder, Generator

    decoder, found = AnswerDecoder(None, STOPS), {}
    for rank in range(ranks):
        collator, place = Collator(0, torch.device("cpu"), rotary_border=border), SimpleNamespace(rank=rank, size=ranks)
        own = Generator(collator, place, decoder, 12, batch_size).rank_answers(model, prompts)
        assert not own.keys() & found.keys()
        found |= own
    ends = {index: decoder.end(ids) for index, ids in found.items()}
    return [found[index][: None if ends[index] is None else ends[index] + 1] for index in range(len(prompts))]


def rows_seen(model):
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda layer, given, output: sizes.append(len(output)))
    return sizes


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 4}),
        ("gemma2", {"sliding_window": 4, "head_dim": 16}),
        ("mixtral", {"num_local_experts": 4}),
        ("bloom", {}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_any_layout_gives_each_prompts_own_answer(kind, changes):
    model = tiny.in_memory(kind, **changes).eval()
    expected = alone(model, PROMPTS, lambda ids: 12)
    assert len(set(map(len, expected))) > 1 or kind in (
        "gemma2",
        "bloom",
        "mamba",
        "lfm2",
    )  # tied layers repeat a token
    assert batched(model, PROMPTS) == batched(model, PROMPTS, batch_size=3, ranks=3) == expected


def test_a_finished_row_and_a_repeated_prompt_cost_nothing():
    model = tiny.in_memory("llama").eval()
    expected, sizes = alone(model, PROMPTS, lambda ids: 12), rows_seen(model)
    assert batched(model, PROMPTS * 2) == expected * 2
    assert sum(sizes) == sum(map(len, expected)) + 1  # and one token, to see what kind of cache it has


def test_an_answer_stops_at_the_last_position_and_crosses_a_rotary_border_alone():
    model = tiny.in_memory("gpt2", n_positions=16).eval()
    assert batched(model, PROMPTS) == alone(model, PROMPTS, lambda ids: min(12, 16 - len(ids)))
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 100.0}
    model = tiny.in_memory("phi3", rope_parameters=rope, original_max_position_embeddings=10, pad_token_id=0).eval()
    assert batched(model, PROMPTS, border=10) == alone(model, PROMPTS, lambda ids: 12)


def test_running_out_of_memory_halves_the_batch_until_it_fits():
    import torch

    def refuse(layer, given):
        if len(given[0]) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model, most = tiny.in_memory("llama").eval(), 3
    expected = alone(model, PROMPTS, lambda ids: 12)
    model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert batched(model, PROMPTS, batch_size=16) == expected
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        batched(model, PROMPTS)


@pytest.mark.parametrize(
    ("kind", "changes", "shares"),
    [("llama", {}, True), ("mistral", {"sliding_window": 4}, False), ("bloom", {}, False)],
)
def test_a_beginning_that_the_prompts_share_is_computed_once_where_that_changes_no_answer(kind, changes, shares):
    model, tokens = tiny.in_memory(kind, **changes).eval(), []
    prompts = [np.append(np.arange(40, 80), ids) for ids in PROMPTS]
    expected = alone(model, prompts, lambda ids: 12)
    model.get_input_embeddings().register_forward_hook(lambda layer, given, _: tokens.append(given[0].numel()))
    assert batched(model, prompts, batch_size=20) == expected and (sum(tokens) < 20 * 40) == shares
