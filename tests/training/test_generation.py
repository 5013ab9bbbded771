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


def batched(model, prompts, batch_size=8, ranks=1, border=None, refills=None, most=12):
    import torch

    from sweeper.metrics.decoding import AnswerDecoder
    from sweeper.training.batching.collator import Collator
    from sweeper.training.generation import Abilities, Generator

    decoder, found = AnswerDecoder(None, STOPS), {}
    for rank in range(ranks):
        collator, place = Collator(0, torch.device("cpu"), rotary_border=border), SimpleNamespace(rank=rank, size=ranks)
        abilities = Abilities(refills[rank] if isinstance(refills, list) else refills)
        generator = Generator(collator, place, decoder, most, lambda: batch_size, abilities=abilities)
        own = generator.rank_answers(model, prompts)
        assert not own.keys() & found.keys()
        found |= own
    ends = {index: decoder.end(ids) for index, ids in found.items()}
    return [found[index][: None if ends[index] is None else ends[index] + 1] for index in range(len(prompts))]


def tokens_seen(model):
    """How many tokens each forward pass takes."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda layer, given, output: sizes.append(given[0].numel()))
    return sizes


WINDOW = {"sliding_window": 4, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
UNTIED = {"tie_word_embeddings": False}  # tied layers repeat a token
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "changes", "refills"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("gemma3_text", WINDOW | UNTIED, True),
        ("mixtral", {"num_local_experts": 4}, True),
        ("deepseek_v3", LATENT | {"qk_nope_head_dim": 16}, True),
        ("gemma2", WINDOW | UNTIED, False),
        ("bloom", UNTIED, False),
        ("mamba", UNTIED, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]} | UNTIED, False),
    ],
)
def test_any_layout_gives_each_prompts_own_answer(kind, changes, refills):
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.generation.refilling_check import can_refill

    model = tiny.in_memory(kind, **changes).eval()
    expected = alone(model, PROMPTS, lambda ids: 12)
    assert len(set(map(len, expected))) > 1
    assert batched(model, PROMPTS) == batched(model, PROMPTS, batch_size=3, ranks=3) == expected
    with torch.no_grad():
        assert can_refill(model, Collator(0, torch.device("cpu"))) == refills


def test_a_model_that_runs_one_layer_twice_fails_the_check_of_the_cache():
    import torch

    from sweeper.training.batching.collator import Collator
    from sweeper.training.generation.refilling_check import can_refill
    from sweeper.training.kernels.packing_check import keeps_packed_examples_apart

    model, collator = tiny.in_memory("llama").eval(), Collator(0, torch.device("cpu"))
    model.model.layers[1] = model.model.layers[0]  # both calls would write to one place in the cache
    with torch.no_grad():
        assert keeps_packed_examples_apart(model, model.lm_head, collator, 100) and not can_refill(model, collator)


def test_tokens_that_a_models_own_config_suppresses_stay_suppressed():
    model = tiny.in_memory("llama").eval()
    model.generation_config.suppress_tokens = list(range(20, 60))
    assert batched(model, PROMPTS) == alone(model, PROMPTS, lambda ids: 12)


def test_a_finished_row_is_refilled_and_a_repeated_prompt_costs_nothing():
    model = tiny.in_memory("llama").eval()
    expected, sizes = alone(model, PROMPTS, lambda ids: 60), tokens_seen(model)
    assert batched(model, PROMPTS * 2, batch_size=4, refills=True, most=60) == expected * 2
    needed = sum(map(len, PROMPTS)) + sum(len(ids) - 1 for ids in expected)
    assert needed - 20 <= sum(sizes) <= needed + 3 * len(PROMPTS)  # an answer's end is seen up to three tokens late
    by_length = [ids for _, ids in sorted(zip(PROMPTS, expected, strict=True), key=lambda pair: -len(pair[0]))]
    assert len(sizes) < sum(max(map(len, by_length[start : start + 4])) for start in range(0, 20, 4))


def test_a_fixed_batch_drops_its_finished_rows():
    model, rows = tiny.in_memory("llama").eval(), []
    expected = alone(model, PROMPTS, lambda ids: 12)
    model.get_input_embeddings().register_forward_hook(lambda layer, given, output: rows.append(len(output)))
    assert batched(model, PROMPTS, refills=False) == expected
    assert sum(rows) == sum(map(len, expected)) + 1  # and one token, to see what kind of cache it has


def test_the_host_reads_tokens_only_now_and_then(monkeypatch):
    from tests.support.in_ranks import host_reads

    model = tiny.in_memory("llama").eval()
    model.lm_head.weight.data[STOPS] = 0  # so no answer ends
    monkeypatch.setattr(host_reads, "phase", "in_reports")
    monkeypatch.setitem(host_reads.counts, "in_reports", 0)
    with host_reads.Copies(), host_reads.DependsOnValues():
        assert set(map(len, batched(model, PROMPTS, batch_size=20, refills=True, most=41))) == {41}
    assert host_reads.counts["in_reports"] == 1 + 40 / 4


def test_a_prompt_that_overflows_spoils_no_other_answer():
    model = tiny.in_memory("llama").eval()
    model.get_input_embeddings().weight.data[0] = np.nan
    model.lm_head.weight.data[0] = 0
    prompts = [np.zeros(14, int), *PROMPTS]
    assert batched(model, prompts, batch_size=2, refills=True)[1:] == alone(model, PROMPTS, lambda ids: 12)


def test_a_prompt_that_is_too_long_for_one_pass_takes_several(monkeypatch):
    from sweeper.training.generation import refilling

    monkeypatch.setitem(refilling._MOST_TOKENS_READ, "cpu", 8)
    model = tiny.in_memory("mistral", sliding_window=6).eval()
    prompts = [np.append(np.arange(40, 60), ids) for ids in PROMPTS]
    expected, sizes = alone(model, prompts, lambda ids: 12), tokens_seen(model)
    assert batched(model, prompts, refills=True) == expected and max(sizes) == 8


def test_ranks_that_generate_in_different_ways_still_answer_each_prompt_once():
    model = tiny.in_memory("gpt2", n_positions=17).eval()  # some answers may reach its last position
    expected = alone(model, PROMPTS, lambda ids: min(12, 17 - len(ids)))
    assert batched(model, PROMPTS, ranks=5, refills=[True, False, True, False, True]) == expected


def test_an_answer_stops_at_the_last_position_and_crosses_a_rotary_border_alone():
    model = tiny.in_memory("gpt2", n_positions=16).eval()
    assert batched(model, PROMPTS) == alone(model, PROMPTS, lambda ids: min(12, 16 - len(ids)))
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 100.0}
    model = tiny.in_memory("phi3", rope_parameters=rope, original_max_position_embeddings=10, pad_token_id=0).eval()
    assert batched(model, PROMPTS, border=10) == alone(model, PROMPTS, lambda ids: 12)


@pytest.mark.parametrize("refills", [False, True])
def test_running_out_of_memory_halves_the_batch_until_it_fits(monkeypatch, refills):
    import torch

    kernel = torch.nn.functional.scaled_dot_product_attention

    def refuse(query, *given, **options):
        if len(query) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return kernel(query, *given, **options)

    model, most = tiny.in_memory("llama").eval(), 3
    expected = alone(model, PROMPTS, lambda ids: 12)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", refuse)
    assert batched(model, PROMPTS, batch_size=16, refills=refills) == expected
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        batched(model, PROMPTS, refills=refills)


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_a_beginning_that_all_prompts_share_is_computed_once_for_all_refills(kind, changes):
    model = tiny.in_memory(kind, **changes).eval()
    prompts = [np.append(np.arange(10, 90), ids) for ids in PROMPTS]
    expected, sizes = alone(model, prompts, lambda ids: 12), tokens_seen(model)
    assert batched(model, prompts, batch_size=3, refills=True) == expected
    assert sizes[0] == 80 and max(sizes[1:]) <= 3 * 12
