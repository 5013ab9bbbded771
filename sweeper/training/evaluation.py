"""Scores a model on the eval set: each example once, whatever the ranks and micro-batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from sweeper.data.prepare import Prepared
from sweeper.data.tokens import Split
from sweeper.protocol.messages import perplexity
from sweeper.spec.settings import Generation
from sweeper.training.batching.collator import Collator
from sweeper.training.batching.schedule import deal
from sweeper.training.loss import token_losses
from sweeper.training.ranks import Ranks
from sweeper.training.text_metrics import TEXT_METRICS, score_text


@dataclass(frozen=True)
class Answers:
    """Where the answer lies in what a model generates."""

    stops: list[int]
    lead: str | None  # in a chat, it comes after this, and after any reasoning

    @classmethod
    def of(cls, prepared: Prepared, tokenizer: Any) -> "Answers":
        return cls(prepared.stop_tokens(tokenizer), prepared.summary().get("chat", {}).get("answer_lead"))

    def text(self, ids: list[int], tokenizer: Any) -> str:
        ids = ids[: next((index for index, token in enumerate(ids) if token in self.stops), len(ids))]
        if self.lead is None:
            return str(tokenizer.decode(ids, skip_special_tokens=True))
        return str(tokenizer.decode(ids).rpartition(self.lead)[2])


@dataclass(frozen=True)
class Evaluator:
    split: Split
    collator: Collator
    ranks: Ranks
    scored_at_once: int
    generated_at_once: int
    answers: Answers
    alive: Callable[[], None]

    def batches(self, rows: np.ndarray, size: int) -> list[np.ndarray]:
        return deal(rows, self.split.lengths, self.ranks.rank, self.ranks.size, size)

    def loss_scores(self, losses: list[float]) -> dict[str, float]:
        loss = math.fsum(losses) / int(self.split.targets.sum()) if all(map(math.isfinite, losses)) else math.nan
        return {"eval_loss": loss, "perplexity": perplexity(loss)}

    @torch.no_grad()
    def example_losses(self, model: Any, head: Any) -> list[float]:
        """Each example's summed negative log-likelihood. Trainer's own figure is a mean of batch means."""
        losses = torch.zeros(len(self.split), dtype=torch.float64, device=self.ranks.device)
        for rows in self.batches(np.arange(len(self.split)), self.scored_at_once):
            batch = self.collator([self.split[row] for row in rows])
            found = token_losses(model, head, batch).double()
            if len(rows):
                losses.index_add_(0, torch.tensor(rows, device=losses.device)[batch.owners], found)
            self.alive()
        return list(self.ranks.total(losses).tolist())

    @torch.no_grad()
    def text_scores(
        self, model: Any, tokenizer: Any, settings: Generation, sharded: bool, seed: int
    ) -> dict[str, float]:
        chosen = np.random.RandomState(seed).permutation(len(self.split))[: settings.max_examples]
        totals = torch.zeros(len(TEXT_METRICS), dtype=torch.float64, device=self.ranks.device)
        for rows in self.batches(chosen, self.generated_at_once):
            inputs = self.collator.prompts([self.split[row] for row in rows])
            greedy = GenerationConfig(
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                min_length=0,
                max_new_tokens=settings.max_new_tokens,
                eos_token_id=self.answers.stops,
                pad_token_id=self.collator.pad_id,
                decoder_start_token_id=self.collator.decoder_start_id,
                use_cache=True,
            )
            output = model.generate(**inputs, generation_config=greedy, synced_gpus=sharded and self.ranks.size > 1)
            start = 1 if self.collator.decoder_start_id is not None else inputs["input_ids"].shape[1]
            for row, ids in zip(rows, output[:, start:].tolist(), strict=False):
                answer = self.answers.text(ids, tokenizer)
                totals += torch.tensor(
                    score_text(answer, self.split.answer(row)), dtype=totals.dtype, device=totals.device
                )
            self.alive()
        return dict(zip(TEXT_METRICS, (self.ranks.total(totals) / len(chosen)).tolist(), strict=True))
