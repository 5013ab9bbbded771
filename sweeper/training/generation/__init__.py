"""Greedy answers to prompts: each once, shared among the ranks, and by the fastest way that suits the model."""

import contextlib
import gc
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sweeper.metrics.decoding import AnswerDecoder
from sweeper.models import architectures
from sweeper.training import failures
from sweeper.training.batching.collator import Collator
from sweeper.training.batching.schedule import deal
from sweeper.training.generation.batches import FixedBatches
from sweeper.training.generation.refilling import Answer, RefillingBatch
from sweeper.training.generation.refilling_check import can_refill
from sweeper.training.ranks import Ranks

_MOST_ON_GPU = 512  # prompts in a batch
_MOST_ON_CPU = 64


def batch_size_for(model: Any, width: int, tokens: int, spare_bytes: int) -> int:
    """Returns how many rows of so many tokens fit, by their keys and values and the activations of their prompts."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    layers = getattr(config, "num_hidden_layers", 32)
    row_bytes = tokens * width * (2 * layers * key_share + 24) * model.dtype.itemsize
    return min(int(spare_bytes // row_bytes), _MOST_ON_CPU if model.device.type == "cpu" else _MOST_ON_GPU)


@dataclass
class Abilities:
    """What is found out about a base model once, for all of its trials."""

    refills: bool | None = None


@dataclass
class Generator:
    collator: Collator
    ranks: Ranks
    decoder: AnswerDecoder
    max_new_tokens: int
    batch_size: Callable[[], int]  # how many prompts should fit now. Every rank must ask
    in_lockstep: bool = False  # the weights are sharded, so every rank must make each forward pass
    pulse: Callable[[], None] = lambda: None
    abilities: Abilities = field(default_factory=Abilities)
    most_rows: int = _MOST_ON_GPU  # it falls when memory runs out
    own_answers: list[Answer] = field(default_factory=list)  # this rank's share of the latest prompts

    def share_answered(self) -> float:
        return sum(answer.is_finished for answer in self.own_answers) / max(1, len(self.own_answers))

    @torch.no_grad()
    def rank_answers(self, model: Any, prompts: Sequence[np.ndarray]) -> dict[int, list[int]]:
        """Returns the generated tokens for this rank's share of the prompts, by the prompt's index."""
        rows = min(self.batch_size(), self.most_rows)
        position_limit = architectures.position_limit(model.config.to_dict()) or math.inf
        by_content = {ids.tobytes(): self._blank_answer(ids, position_limit) for ids in prompts}
        answers = list(by_content.values())
        batches = self._own_batches(answers, rows, position_limit)  # one rank may go another way than its peers
        self.own_answers = [answer for batch in batches for answer in batch]
        if rows > 1 and self._refills(model):
            self._answer_refilling(model, self.own_answers, rows)
        else:
            self._answer_in_batches(model, batches)
        in_order = (by_content[ids.tobytes()] for ids in prompts)
        return {index: answer.tokens for index, answer in enumerate(in_order) if answer.is_finished}

    def _blank_answer(self, prompt: np.ndarray, position_limit: float) -> Answer:
        if not len(prompt):
            prompt = np.full(1, self.collator.pad_id)
        return Answer(prompt, most_tokens=int(min(self.max_new_tokens, max(position_limit - len(prompt), 1))))

    def _own_batches(self, answers: list[Answer], rows: int, position_limit: float) -> list[list[Answer]]:
        """Returns this rank's share, which does not depend on `rows`, in batches of like lengths."""
        lengths = np.array([len(answer.prompt) for answer in answers])
        # An answer that grows past a border would take the others in a fixed batch along.
        room = min(position_limit, self.collator.rotary_border or math.inf) - lengths
        may_cross = (room >= 0) & (room < self.max_new_tokens)
        alone = self._deal(np.flatnonzero(may_cross), lengths, 1)
        together = self._deal(np.flatnonzero(~may_cross), lengths, rows)
        return [[answers[index] for index in batch] for batch in alone + together]

    def _refills(self, model: Any) -> bool:
        if self.abilities.refills is None:
            self.abilities.refills = not self.in_lockstep and can_refill(model, self.collator)
        return self.abilities.refills

    def _answer_refilling(self, model: Any, answers: list[Answer], rows: int) -> None:
        while unfinished := [answer for answer in answers if not answer.is_finished]:
            rows = min(rows, self.most_rows, len(unfinished))
            with self._halving_if_out_of_memory(rows):
                RefillingBatch(model, self.collator, unfinished, rows, self.decoder.stops).run(self.pulse)

    def _answer_in_batches(self, model: Any, batches: list[list[Answer]]) -> None:
        fixed = FixedBatches(model, self.collator, self.decoder.stops, self.in_lockstep, self.pulse)
        while batches:
            batch = batches.pop(0)
            if len(batch) <= self.most_rows and (batch or self.in_lockstep):
                with self._halving_if_out_of_memory(len(batch)):
                    self._answer_batch(fixed, batch)
            if len(batch) > self.most_rows:
                half = math.ceil(len(batch) / 2)
                batches[:0] = [batch[:half], batch[half:]]

    def _answer_batch(self, fixed: FixedBatches, batch: list[Answer]) -> None:
        most_tokens = min((answer.most_tokens for answer in batch), default=self.max_new_tokens)
        generated = fixed.answer([answer.prompt for answer in batch], most_tokens)
        for answer, tokens in zip(batch, generated, strict=True):
            answer.tokens = tokens
            answer.is_finished = True

    def _deal(self, indices: np.ndarray, lengths: np.ndarray, rows: int) -> list[np.ndarray]:
        return deal(indices, lengths, self.ranks.rank, self.ranks.size, rows, self.collator.rotary_border)

    @contextlib.contextmanager
    def _halving_if_out_of_memory(self, rows: int) -> Iterator[None]:
        """Ends the block if so many rows run out of memory, and lowers `most_rows`."""
        try:
            yield
        except Exception as error:  # ranks that are in lockstep cannot part; the driver starts them again with less
            if failures.kind_of(error) != "memory" or self.in_lockstep or rows == 1:
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the batch's tensors
            self.most_rows = math.ceil(rows / 2)
            print(f"Generation ran out of memory, and goes on with {self.most_rows} prompts at once.", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
