"""Sampled tokens have the model's probabilities, and depend on nothing but the weights and their own seed."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from pytest import approx

from tests.support import tiny

PROMPTS = [np.array([5, 6, 7, *range(20, 20 + length)]) for length in (6, 2, 4)]


def sample(model, prompts, rows, group_size=4, temperature=0.9):
    import torch

    from sweeper.metrics.decoding import AnswerDecoder
    from sweeper.training.batching.collator import Collator
    from sweeper.training.generation import Generator
    from sweeper.training.generation.sampling import Sampler

    decoder = AnswerDecoder(None, stops=list(range(1, 12)))
    ranks = SimpleNamespace(rank=0, size=1)
    generator = Generator(Collator(0, torch.device("cpu")), ranks, decoder, max_new_tokens=9, batch_size=lambda: rows)
    seeds = {generator.blank_answer(model, ids): (len(ids), place) for ids in prompts for place in range(group_size)}
    sampler = Sampler(seeds, temperature)
    generator.answer_all(model.eval(), list(seeds), sampler)
    return sampler.by_token()


def test_tokens_are_drawn_with_the_tempered_probabilities_and_never_with_none():
    import torch

    from sweeper.training.generation.answers import Answer
    from sweeper.training.generation.sampling import Sampler

    logits = torch.tensor([0.3, -1.0, 2.0, -np.inf, 0.0, 1.1, -0.5, 0.9, -2.0, 1.7, 0.2])  # no square number of them
    answers = [Answer(np.ones(1), 1) for _ in range(20_000)]
    sampler = Sampler({answer: (7, number) for number, answer in enumerate(answers)}, temperature=1.5)
    sampler.begin(answers)
    counts = np.bincount(sampler.choose(answers, logits.expand(len(answers), -1)), minlength=11)
    expected = len(answers) * scipy.special.softmax(logits.double().numpy() / 1.5)
    assert len(counts) == 11 and counts[3] == 0
    assert scipy.stats.chisquare(np.delete(counts, 3), np.delete(expected, 3)).pvalue > 0.01


@pytest.mark.parametrize("attention", ["sdpa", "eager"], ids=["continuous batching", "generate"])
def test_no_batch_changes_an_answer_and_its_entropy_and_probability_are_the_models(attention):
    import torch

    model = tiny.in_memory("llama", attn_implementation=attention)
    alone = {(len(answer.prompt), *answer.tokens) for ids in PROMPTS for answer in sample(model, [ids], rows=1)}
    assert len(alone) > 9 and len({len(tokens) for tokens in alone}) > 2
    for rows in (3, 6, 64):
        by_token = sample(model, PROMPTS, rows)
        assert {(len(answer.prompt), *answer.tokens) for answer in by_token} == alone
        for answer, facts in by_token.items():
            with torch.no_grad():
                logits = model(torch.tensor([[*answer.prompt, *answer.tokens]])).logits[0, len(answer.prompt) - 1 : -1]
            choices = torch.distributions.Categorical(logits=logits / 0.9)
            expected = torch.stack([choices.entropy(), choices.log_prob(torch.tensor(answer.tokens))], 1)
            assert facts == approx(expected.numpy(), abs=1e-4)


def test_a_prompt_is_computed_once_for_its_whole_group():
    model = tiny.in_memory("llama")
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten().tolist()))
    prompt = np.arange(40, 70)
    sample(model, [prompt, prompt[::-1]], rows=8, group_size=8)
    assert [tokens for tokens in seen if len(tokens) >= len(prompt) and 69 in tokens[::29]] == [
        prompt.tolist(),
        prompt[::-1].tolist(),
    ]
