"""Answers one fixed batch with transformers' `generate`, which serves any model."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sweeper.training.batching.collator import Collator
from sweeper.training.generation.answers import Answer, Greedy

_FINISHED_SHARE = 1 / 8  # of a batch: then its finished rows are dropped, which costs a copy of the cache


class _EnoughRowsFinished(StoppingCriteria):
    """Interrupts a batch once that share of its rows is finished."""

    def __init__(self, stops: torch.Tensor, share: float, pulse: Callable[[], None]) -> None:
        self.stops = stops
        self.share = share
        self.pulse = pulse
        self.finished: Any = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        self.pulse()
        self.finished = torch.isin(input_ids[:, -1], self.stops.to(input_ids.device)) | self.finished
        return self.finished | (self.finished.float().mean() >= self.share)


class _Chosen(LogitsProcessor):
    """Leaves `generate` only the tokens that are chosen for these answers."""

    def __init__(self, chooser: Greedy, answers: list[Answer]) -> None:
        self.chooser = chooser
        self.answers = answers

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = self.chooser.choose(self.answers, scores)
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0.0)


@dataclass
class FixedBatches:
    model: Any
    collator: Collator
    stops: list[int]
    in_lockstep: bool  # the weights are sharded, so every rank must make each forward pass
    pulse: Callable[[], None]
    chooser: Greedy

    def answer(self, batch: list[Answer], most_tokens: int) -> list[list[int]]:
        """Drops finished rows now and then. `generate` would go on computing them until the longest answer ends."""
        self.chooser.begin(batch)
        prompts = [answer.prompt for answer in batch]
        drops_rows = len(prompts) > 1 and not self.in_lockstep and self._has_plain_cache
        inputs = self.collator.prompts(prompts)
        answer_start = inputs["input_ids"].shape[1] if self.collator.decoder_start_id is None else 1
        finished_share = _FINISHED_SHARE if drops_rows else math.inf
        rows = np.arange(len(inputs["input_ids"]))
        answers: dict[int, list[int]] = {}
        tokens_made = 0
        while True:
            going_on = [batch[row] for row in rows if batch]  # a rank with no prompts has a filler
            output = self._generate(inputs, most_tokens - tokens_made, finished_share, going_on)
            tokens = output.sequences[:, answer_start:].tolist()
            answers.update(zip(rows.tolist(), tokens, strict=True))
            unfinished = self._unfinished(tokens, most_tokens)
            if not (unfinished and drops_rows):
                return [answers[row] for row in range(len(prompts))]
            rows = rows[unfinished]
            tokens_made = output.sequences.shape[1] - answer_start
            inputs = _inputs_to_go_on(output, inputs["attention_mask"], unfinished)

    def _unfinished(self, tokens: list[list[int]], most_tokens: int) -> list[int]:
        stops = set(self.stops)
        return [index for index, ids in enumerate(tokens) if len(ids) < most_tokens and stops.isdisjoint(ids)]

    def _generate(self, inputs: dict[str, Any], most_tokens: int, finished_share: float, answers: list[Answer]) -> Any:
        greedy = GenerationConfig(
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            min_length=0,
            min_new_tokens=0,
            max_new_tokens=most_tokens,
            eos_token_id=self.stops,
            pad_token_id=self.collator.pad_id,
            decoder_start_token_id=self.collator.decoder_start_id,
            use_cache=True,
            return_dict_in_generate=True,
        )
        stops = torch.tensor(self.stops, device=self.collator.device)
        criteria = StoppingCriteriaList([_EnoughRowsFinished(stops, finished_share, self.pulse)])
        processors = LogitsProcessorList([_Chosen(self.chooser, answers)] if answers else [])
        return self.model.generate(
            **inputs,
            generation_config=greedy,
            logits_processor=processors,
            stopping_criteria=criteria,
            synced_gpus=self.in_lockstep,
        )

    @functools.cached_property
    def _has_plain_cache(self) -> bool:
        """Whether the cache holds all of a row's state."""
        config = self.model.config
        # Multimodal wrappers and a model's own code may keep more elsewhere.
        if config.is_encoder_decoder or config.get_text_config() is not config or "auto_map" in vars(config):
            return False
        _, cache = _cache_of(self._generate(self.collator.prompts([]), 1, math.inf, answers=[]))
        if type(cache) is not DynamicCache:
            return False
        return {type(layer) for layer in cache.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}


def _inputs_to_go_on(output: Any, mask: torch.Tensor, rows: list[int]) -> dict[str, Any]:
    """Returns the inputs with which `generate` goes on for those rows alone."""
    ids = output.sequences[rows]
    cache_name, cache = _cache_of(output)
    cache.batch_select_indices(torch.tensor(rows))
    mask = torch.nn.functional.pad(mask[rows], (0, ids.shape[1] - mask.shape[1]), value=1)
    return {"input_ids": ids, "attention_mask": mask, cache_name: cache}


def _cache_of(output: Any) -> tuple[Any, Any]:
    """Returns the cache's name, which differs between versions of transformers, and the cache. Both may be None."""
    for name, value in output.items():
        if isinstance(value, Cache):
            return name, value
    return None, None
