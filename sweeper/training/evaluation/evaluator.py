"""Scores a model on the eval set: each example once, whatever the ranks and micro-batches."""

import contextlib
import dataclasses
import functools
import json
import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sweeper.data.prepared import Prepared
from sweeper.data.questions import most_new_tokens, prompt_ids
from sweeper.data.tokens.token_files import Split
from sweeper.metrics.scoring import scores_from, with_rows
from sweeper.protocol.examples import Examples, Question
from sweeper.protocol.folders import AttemptFolder, write_atomically
from sweeper.protocol.messages import Request
from sweeper.spec.settings import Measure
from sweeper.spec.trial import TrialSettings
from sweeper.training import failures
from sweeper.training.batching.schedule import deal
from sweeper.training.evaluation.scoring import AnswerScorer
from sweeper.training.generation import Generator
from sweeper.training.objectives import Loss
from sweeper.training.objectives.scoring_head import LabelLoss
from sweeper.training.objectives.sft import Sft

Scores = dict[str, float]


@dataclass(frozen=True)
class EvalData:
    split: Split
    questions: list[Question]
    loss_sets: Mapping[str, Split]  # by the name of the `loss` metric

    @classmethod
    def of(cls, request: Request, split_name: str, most_answers: int) -> "EvalData":
        prepared = Prepared(Path(str(request.data_path)))
        loss_sets = {}
        if split_name == "eval" and request.loss_sets:
            loss_sets = {metric: Prepared(Path(path)).split("eval") for metric, path in request.loss_sets.items()}
        return cls(prepared.split(split_name), prepared.questions(split_name, most_answers), loss_sets)

    def max_new_tokens(self, settings: TrialSettings) -> int:
        return most_new_tokens(settings.sweep.generation.max_new_tokens, self.split, self.questions)


@dataclass(eq=False)
class Evaluator:
    """Every rank must make each call. `wrapped` is the model as its strategy runs it."""

    settings: TrialSettings
    request: Request
    folder: AttemptFolder
    data: EvalData
    generator: Generator
    loss: Loss
    batch_size_for: Callable[[Split], int] = lambda split: 1
    autocast: Callable[[], Any] = contextlib.nullcontext
    share_scored: float = 0.0  # of the examples whose outputs are being computed

    def __post_init__(self) -> None:
        self.ranks = self.generator.ranks
        self.collator = self.generator.collator
        self.pulse = self.generator.pulse
        measures = self.settings.measures.items()
        self.answer_measures = {name: measure for name, measure in measures if measure.needs == "answers"}
        self.scorer = AnswerScorer(
            self.answer_measures, self.data.questions, self.request, self.folder, self.ranks, self.pulse
        )

    @property
    def answers_are_only_samples(self) -> bool:
        """Whether a few answers are generated to be read, with no metric resting on them."""
        return bool(self.data.questions) and not (self.answer_measures or self.settings.task.has_head)

    @torch.no_grad()
    def evaluate(
        self, model: Any, wrapped: Any, saved_answers: Path | None = None, untuned: bool = False
    ) -> tuple[Scores, Examples]:
        """Returns the scores, and each example's part in them. `saved_answers` spares generating again after a kill."""
        wrapped.eval()
        split = self.data.split
        if untuned and split.name in self.loss.reference:
            outputs = self.loss.reference[split.name]
        else:
            outputs = np.zeros((len(split), self.loss.width))
            if len(rows := np.flatnonzero(split.targets)):  # a row of `grpo` may have no reference
                outputs[rows] = self.outputs(model, wrapped, split, rows)
        examples = self.loss.scored(outputs, split)
        losses = self._scores(examples, measures={})
        if not math.isfinite(losses.get("eval_loss", 0.0)):
            return losses, examples
        if "bits_per_byte" in self.settings.measures:
            examples = self._with_bits_per_byte(examples)
        examples = self._with_loss_sets(examples, model, wrapped)
        if isinstance(self.loss, LabelLoss):
            examples = self._with_predicted_labels(examples, self.loss.predictions(outputs), untuned)
        elif self.answer_measures:
            examples = examples.with_answers(self.answers(model, saved_answers))
        if self.answer_measures:
            examples = self.scorer.score(examples)
        return self._scores(examples, self.settings.measures), examples

    def _scores(self, examples: Examples, measures: Mapping[str, Measure]) -> Scores:
        return scores_from(examples, self.data.split.targets.tolist(), measures, self.settings.task.has_head)

    @functools.cached_property
    def _answer_bytes(self) -> list[int]:
        decode = functools.partial(self.generator.decoder.tokenizer.decode, skip_special_tokens=True)
        return self.data.split.answer_bytes(decode)

    def _with_bits_per_byte(self, examples: Examples) -> Examples:
        counts = [[loss / math.log(2), size] for loss, size in zip(examples.losses, self._answer_bytes, strict=True)]
        return dataclasses.replace(examples, counts={"bits_per_byte": counts})

    def _with_loss_sets(self, examples: Examples, model: Any, wrapped: Any) -> Examples:
        for name, split in self.data.loss_sets.items():
            losses = self.outputs(model, wrapped, split, loss=Sft(self.settings.train))[:, 0].tolist()
            rows = [[loss, int(count)] for loss, count in zip(losses, split.targets, strict=True)]
            examples = with_rows(examples, name, self.settings.measures[name], rows)
        return examples

    def _with_predicted_labels(self, examples: Examples, predictions: list[str], untuned: bool) -> Examples:
        names = self.data.split.label_names
        answers = [predictions[question.row] for question in self.data.questions]
        return dataclasses.replace(examples, answers=answers, labels=names if untuned else [])

    @torch.no_grad()
    def outputs(
        self, model: Any, wrapped: Any, split: Split, rows: np.ndarray | None = None, loss: Loss | None = None
    ) -> np.ndarray:
        """Returns the loss's outputs for each example, or for each of `rows`."""
        loss = loss or self.loss
        if rows is None:
            rows = np.arange(len(split))
        outputs = torch.zeros(len(rows), loss.width, dtype=torch.float64, device=self.ranks.device)
        batches = deal(
            np.arange(len(rows)),
            split.lengths[rows],
            rank=self.ranks.rank,
            world_size=self.ranks.size,
            micro_batch_size=self.batch_size_for(split),
            border=self.collator.rotary_border,
        )
        for count, places in enumerate(batches, 1):
            batch = loss.batch(self.collator, split, rows[places], training=False)
            outputs[self.collator.tensor(places)] = loss.outputs(wrapped, model, batch).to(outputs.device)
            self.share_scored = count / len(batches)
            self.pulse()
        return np.asarray(self.ranks.total(outputs).cpu().numpy())

    def samples(self, model: Any) -> Examples:
        """Returns a few answers, or none if the model cannot generate: no score rests on them."""
        model.eval()
        rank_answers = {}
        try:
            rank_answers = self._rank_answers(model)
        except Exception as error:
            if self.generator.in_lockstep and failures.kind_of(error) == "memory":  # the other ranks cannot know
                raise
            print(f"No sample answers could be generated:\n{traceback.format_exc()}", flush=True)
        return self._gathered(rank_answers)

    def answers(self, model: Any, saved_answers: Path | None = None) -> Examples:
        """Returns the answers in that file if it has them. Otherwise generates them, and saves them there."""
        if not self.ranks.is_first:
            saved_answers = None
        saved = None
        if saved_answers:
            with contextlib.suppress(OSError, ValueError):
                saved = json.loads(saved_answers.read_bytes())
        saved = self.ranks.gather_objects(saved)[0]
        if saved:
            return Examples.from_json(saved)
        answered = self._gathered(self._rank_answers(model))
        if saved_answers:
            write_atomically(saved_answers, json.dumps(answered.details()))
        return answered

    @torch.no_grad()
    def _rank_answers(self, model: Any) -> dict[int, list[int]]:
        prompts = [prompt_ids(self.data.split, question.row) for question in self.data.questions]
        with self.autocast():
            return self.generator.rank_answers(model, prompts)

    def _gathered(self, rank_answers: dict[int, list[int]]) -> Examples:
        """Returns all ranks' answers as text, or none if a rank's are missing."""
        by_index = {}
        for share in self.ranks.gather_objects(rank_answers):
            by_index.update(share)
        if len(by_index) != len(self.data.questions):
            return Examples()
        return self.generator.decoder.answers([by_index[index] for index in sorted(by_index)], self.data.questions)
