"""Scores a model on the eval set: each example once, whatever the ranks and micro-batches."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from sweeper.data.prepare import Prepared
from sweeper.data.tokens import Split
from sweeper.spec.metrics import scorers
from sweeper.spec.trial import TrialSettings
from sweeper.training.batching.collator import Collator
from sweeper.training.batching.schedule import deal
from sweeper.training.objectives import loss_of
from sweeper.training.ranks import Ranks

Scores = dict[str, float]


class Answers:
    """Where the answer lies in what a model generates."""

    def __init__(self, prepared: Prepared, tokenizer: Any) -> None:
        self.tokenizer, self.stops = tokenizer, prepared.stop_tokens(tokenizer)
        self.lead = prepared.summary().get("chat", {}).get("answer_lead")  # in a chat, it follows any reasoning

    def text(self, ids: list[int]) -> str:
        ids = ids[: next((index for index, token in enumerate(ids) if token in self.stops), len(ids))]
        if self.lead is None:
            return str(self.tokenizer.decode(ids, skip_special_tokens=True))
        return str(self.tokenizer.decode(ids).rpartition(self.lead)[2])


@dataclass(frozen=True)
class Evaluator:
    settings: TrialSettings
    split: Split
    collator: Collator
    ranks: Ranks
    answers: Answers
    scored_at_once: int = 1
    generated_at_once: int = 1
    alive: Callable[[], None] = lambda: None

    @property
    def targets(self) -> int:
        return loss_of(self.settings).count(self.split, slice(None))

    @torch.no_grad()
    def evaluate(self, model: Any, wrapped: Any, autocast: Any = contextlib.nullcontext) -> tuple[Scores, list[float]]:
        """The metrics, and each example's summed loss. `wrapped` is the model as its strategy runs it."""
        wrapped.eval()
        losses = self.example_losses(wrapped, model.get_output_embeddings())
        metrics = {name: score(losses, self.targets) for name, score in scorers("losses").items()}
        if self.settings.objective.needs_generations and math.isfinite(metrics["eval_loss"]):
            with autocast():
                metrics |= self.generation_scores(model)
        return metrics, losses

    def batches(self, rows: np.ndarray, size: int) -> list[np.ndarray]:
        return deal(rows, self.split.lengths, self.ranks.rank, self.ranks.size, size, self.collator.rotary_border)

    def example_losses(self, model: Any, head: Any) -> list[float]:
        """Trainer's own figure is a mean of batch means."""
        losses = torch.zeros(len(self.split), dtype=torch.float64, device=self.ranks.device)
        for rows in self.batches(np.arange(len(self.split)), self.scored_at_once):
            batch = self.collator([self.split[row] for row in rows])
            found = loss_of(self.settings).losses(model, head, batch).double()
            if len(rows):
                losses.index_add_(0, torch.tensor(rows, device=losses.device)[batch.owners], found)
            self.alive()
        return list(self.ranks.total(losses).tolist())

    def generation_scores(self, model: Any) -> Scores:
        limits, functions = self.settings.sweep.generation, scorers("generations")
        chosen = np.random.RandomState(self.settings.study_seed).permutation(len(self.split))[: limits.max_examples]
        totals = torch.zeros(len(functions), dtype=torch.float64, device=self.ranks.device)
        # An answer that grows past the rotary border would take the others in its batch along.
        may_cross = self.split.lengths.max() + limits.max_new_tokens > (self.collator.rotary_border or math.inf)
        for rows in self.batches(chosen, 1 if may_cross else self.generated_at_once):
            texts = {"completions": self.generate(model, rows), "references": list(map(self.split.answer, rows))}
            for scores in zip(*(score(**texts) for score in functions.values()), strict=True):
                totals += torch.tensor(scores, dtype=totals.dtype, device=totals.device)
            self.alive()
        return dict(zip(functions, (self.ranks.total(totals) / len(chosen)).tolist(), strict=True))

    def generate(self, model: Any, rows: np.ndarray) -> list[str]:
        inputs = self.collator.prompts([self.split[row] for row in rows])
        greedy = GenerationConfig(
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            min_length=0,
            max_new_tokens=self.settings.sweep.generation.max_new_tokens,
            eos_token_id=self.answers.stops,
            pad_token_id=self.collator.pad_id,
            decoder_start_token_id=self.collator.decoder_start_id,
            use_cache=True,
        )
        in_step = self.settings.strategy.shards_weights and self.ranks.size > 1
        output = model.generate(**inputs, generation_config=greedy, synced_gpus=in_step)
        start = 1 if self.collator.decoder_start_id is not None else inputs["input_ids"].shape[1]
        return [self.answers.text(ids) for ids in output[: len(rows), start:].tolist()]
