"""Answers to prompts: each once, shared among the ranks, and by the fastest way that suits the model."""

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
from sweeper.training.generation.answers import Answer, Greedy
from sweeper.training.generation.batches import FixedBatches
from sweeper.training.generation.refilling import RefillingBatch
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
    position_limit: float | None = None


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

    def rank_answers(self, model: Any, prompts: Sequence[np.ndarray]) -> dict[int, list[int]]:
        """Returns the greedy tokens for this rank's share of the prompts, by the prompt's index."""
        by_content = {ids.tobytes(): self.blank_answer(model, ids) for ids in prompts}
        self._answer(model, list(by_content.values()), Greedy(), self.ranks.rank, self.ranks.size)
        in_order = (by_content[ids.tobytes()] for ids in prompts)
        return {index: answer.tokens for index, answer in enumerate(in_order) if answer.is_finished}

    def answer_all(self, model: Any, answers: list[Answer], chooser: Greedy) -> None:
        """Finishes answers that are this rank's alone."""
        self._answer(model, answers, chooser, rank=0, world_size=1)

    def blank_answer(self, model: Any, prompt: np.ndarray) -> Answer:
        if not len(prompt):
            prompt = np.full(1, self.collator.pad_id)
        room = max(self._position_limit(model) - len(prompt), 1)
        return Answer(prompt, most_tokens=int(min(self.max_new_tokens, room)))

    def _position_limit(self, model: Any) -> float:
        if self.abilities.position_limit is None:
            self.abilities.position_limit = architectures.position_limit(model.config.to_dict()) or math.inf
        return self.abilities.position_limit

    @torch.no_grad()
    def _answer(self, model: Any, answers: list[Answer], chooser: Greedy, rank: int, world_size: int) -> None:
        rows = min(self.batch_size(), self.most_rows)
        # Dealt before the way is chosen, since one rank may go another way than its peers.
        batches = self._own_batches(model, answers, rows, rank, world_size)
        self.own_answers = [answer for batch in batches for answer in batch]
        if rows > 1 and self._refills(model):
            self._answer_refilling(model, self.own_answers, rows, chooser)
        else:
            self._answer_in_batches(model, batches, chooser)

    def _own_batches(self, model: Any, answers: list[Answer], rows: int, rank: int, size: int) -> list[list[Answer]]:
        """Returns the share of one of so many ranks, which does not depend on `rows`, in batches of like lengths."""
        lengths = np.array([len(answer.prompt) for answer in answers], int)
        border = self.collator.rotary_border
        # An answer that grows past a border would take the others in a fixed batch along.
        room = min(self._position_limit(model), border or math.inf) - lengths
        may_cross = (room >= 0) & (room < self.max_new_tokens)
        alone = deal(np.flatnonzero(may_cross), lengths, rank, size, 1, border)
        together = deal(np.flatnonzero(~may_cross), lengths, rank, size, rows, border)
        return [[answers[index] for index in batch] for batch in alone + together]

    def _refills(self, model: Any) -> bool:
        if self.abilities.refills is None:
            self.abilities.refills = not self.in_lockstep and can_refill(model, self.collator)
        return self.abilities.refills

    def _answer_refilling(self, model: Any, answers: list[Answer], rows: int, chooser: Greedy) -> None:
        while unfinished := [answer for answer in answers if not answer.is_finished]:
            rows = min(rows, self.most_rows, len(unfinished))
            with self._halving_if_out_of_memory(rows):
                RefillingBatch(model, self.collator, unfinished, rows, self.decoder.stops, chooser).run(self.pulse)

    def _answer_in_batches(self, model: Any, batches: list[list[Answer]], chooser: Greedy) -> None:
        fixed = FixedBatches(model, self.collator, self.decoder.stops, self.in_lockstep, self.pulse, chooser)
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
        for answer, tokens in zip(batch, fixed.answer(batch, most_tokens), strict=True):
            answer.extend(tokens, set(self.decoder.stops))
            answer.is_finished = True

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
