"""Three ways to the greedy answers of some prompts: sweeper's, and transformers' fixed and continuous batching."""

import os

import numpy as np
import torch
import transformers

from sweeper.metrics.decoding import AnswerDecoder
from sweeper.training.batching.collator import Collator
from sweeper.training.generation import Generator, batch_size_for
from sweeper.training.ranks import Ranks

Tokens = list[int]


def by_sweeper(model, prompts: list[Tokens], stops: Tokens, most: int, spare_bytes: int) -> list[Tokens]:
    """Includes the check that a worker makes before it first generates."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    rows = batch_size_for(model, model.config.hidden_size, max(map(len, prompts)) + most, spare_bytes)
    collator = Collator(stops[0], model.device)
    generator = Generator(collator, Ranks(model.device.type, 1), AnswerDecoder(None, stops), most, lambda: rows)
    answers = generator.rank_answers(model, list(map(np.array, prompts)))
    return [_until_stop(answers[index], stops) for index in range(len(prompts))]


def by_fixed_batches(model, prompts: list[Tokens], stops: Tokens, most: int, size: int) -> list[Tokens]:
    """Give it the prompts sorted by length, which is its best case."""
    answers = []
    for start in range(0, len(prompts), size):
        batch = prompts[start : start + size]
        width = max(map(len, batch))
        ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch], device=model.device)
        made = model.generate(input_ids=ids, attention_mask=mask, generation_config=_greedy(stops, most))
        answers += made[:, width:].tolist()
    return [_until_stop(answer, stops) for answer in answers]


def by_continuous_batching(model, prompts: list[Tokens], stops: Tokens, most: int) -> list[Tokens]:
    batching = transformers.ContinuousBatchingConfig()
    if model.device.type == "cpu":  # by default, it would take most of the host's memory
        batching = transformers.ContinuousBatchingConfig(num_blocks=4 * len(prompts), max_batch_tokens=512)
    results = model.generate_batch(prompts, _greedy(stops, most), batching, progress_bar=False)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [_until_stop(by_prompt[tuple(prompt)], stops) for prompt in prompts]


def _greedy(stops: Tokens, most: int) -> transformers.GenerationConfig:
    return transformers.GenerationConfig(
        do_sample=False, max_new_tokens=most, eos_token_id=stops, pad_token_id=stops[0], use_cache=True
    )


def _until_stop(answer: Tokens, stops: Tokens) -> Tokens:
    ends = np.flatnonzero(np.isin(answer, stops))
    return answer[: ends[0] + 1] if len(ends) else answer
