"""Scores a model on the eval set: each example once, whatever the ranks and micro-batches."""

import contextlib
import dataclasses
import functools
import json
import math
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sweeper.data.prepared import Prepared
from sweeper.data.questions import prompt_ids
from sweeper.data.tokens.token_files import Split
from sweeper.errors import ScorerChanged, ScorerFailed
from sweeper.metrics.scoring import Scoring, value_of, with_rows
from sweeper.protocol.examples import Examples, Question
from sweeper.protocol.folders import AttemptFolder, write_atomically
from sweeper.protocol.messages import Request
from sweeper.spec.metrics import LOSS_METRICS
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training import failures
from sweeper.training.batching.schedule import deal
from sweeper.training.evaluation.generation import Generator
from sweeper.training.objectives import Loss
from sweeper.training.objectives.sft import Sft

Scores = dict[str, float]
_SCORER_ERRORS = {"failed": ScorerFailed, "changed": ScorerChanged}


@dataclass(frozen=True)
class EvalData:
    split: Split
    questions: list[Question]
    sets: Mapping[str, Split]  # of the `loss` metrics

    @classmethod
    def of(cls, request: Request, name: str, most_answers: int) -> "EvalData":
        prepared, sets = Prepared(Path(str(request.data_path))), request.loss_sets if name == "eval" else None
        others = {metric: Prepared(Path(path)).split("eval") for metric, path in (sets or {}).items()}
        return cls(prepared.split(name), prepared.questions(name, most_answers), others)


@dataclass(eq=False)
class Evaluator:
    settings: TrialSettings
    request: Request
    folder: AttemptFolder
    data: EvalData
    generator: Generator
    loss: Loss
    scored_at_once: Callable[[Split], int] = lambda split: 1
    autocast: Callable[[], Any] = contextlib.nullcontext

    def __post_init__(self) -> None:
        self.ranks, self.collator, self.alive = self.generator.ranks, self.generator.collator, self.generator.alive
        self.on_answers = {name: each for name, each in self.settings.measures.items() if each.needs == "answers"}
        self.scorings = 0

    @functools.cached_property
    def answer_bytes(self) -> list[int]:
        return self.data.split.answer_bytes(
            functools.partial(self.generator.wording.tokenizer.decode, skip_special_tokens=True)
        )

    @torch.no_grad()
    def evaluate(
        self, model: Any, wrapped: Any, kept: Path | None = None, untuned: bool = False
    ) -> tuple[Scores, Examples]:
        """`wrapped` is the model as its strategy runs it. The file `kept` spares generating again after a kill."""
        wrapped.eval()
        split, known = self.data.split, self.loss.reference.get(self.data.split.name) if untuned else None
        examples = self.loss.scored(self.outputs(model, wrapped, split) if known is None else known, split)
        summed = [[loss, 0] for loss in examples.losses] + [[0, int(split.targets.sum())]]
        metrics = {name: value_of(name, summed) for name in LOSS_METRICS[: 1 if self.settings.task.has_head else None]}
        if not math.isfinite(metrics["eval_loss"]):
            return metrics, examples
        if "bits_per_byte" in self.settings.measures:
            counts = [[loss / math.log(2), size] for loss, size in zip(examples.losses, self.answer_bytes, strict=True)]
            examples = dataclasses.replace(examples, counts={"bits_per_byte": counts})
        for name, split in self.data.sets.items():
            losses = self.outputs(model, wrapped, split, loss=Sft(self.settings.train))[:, 0].tolist()
            rows = [[loss, int(count)] for loss, count in zip(losses, split.targets, strict=True)]
            examples = with_rows(examples, name, self.settings.measures[name], rows)
        if names := self.data.split.label_names:
            said = [names[int(examples.counts["macro_f1"][each.row][1])] for each in self.data.questions]
            examples = dataclasses.replace(examples, answers=said, labels=names if untuned else [])
        elif self.on_answers:
            answered = self.answered(model, kept)
            examples = dataclasses.replace(examples, answers=answered.answers, cut=answered.cut)
        examples = self.scored(examples) if self.on_answers else examples
        measures = self.settings.measures.items()
        return metrics | {
            name: value_of(each.kind, own) for name, each in measures if (own := examples.rows(name))
        }, examples

    @torch.no_grad()
    def outputs(
        self, model: Any, wrapped: Any, split: Split, rows: np.ndarray | None = None, loss: Loss | None = None
    ) -> np.ndarray:
        """For each example, or for each of `rows`. Trainer's own figure is a mean of batch means."""
        loss, rows = loss or self.loss, np.arange(len(split)) if rows is None else rows
        found = torch.zeros(len(rows), loss.width, dtype=torch.float64, device=self.ranks.device)
        layout = self.ranks.rank, self.ranks.size, self.scored_at_once(split), self.collator.rotary_border
        for part in deal(np.arange(len(rows)), split.lengths[rows], *layout):
            batch = loss.batch(self.collator, split, rows[part], training=False)
            found[part] = loss.outputs(wrapped, model, batch).to(found.device)
            self.alive()
        return np.asarray(self.ranks.total(found).cpu().numpy())

    @property
    def only_samples(self) -> bool:
        return bool(self.data.questions) and not (self.on_answers or self.settings.task.has_head)

    def samples(self, model: Any) -> Examples:
        """No score rests on them, so a model that cannot generate still trains."""
        model.eval()
        own = {}
        try:
            own = self._own_share(model)
        except Exception as error:
            if self.generator.in_step and failures.kind_of(error) == "memory":  # the other ranks cannot know
                raise
            print(f"No sample answers could be generated:\n{traceback.format_exc()}", flush=True)
        return self._gathered(own)

    def answered(self, model: Any, kept: Path | None) -> Examples:
        known = None
        with contextlib.suppress(OSError, ValueError):
            known = json.loads(kept.read_bytes()) if kept and self.ranks.rank == 0 else None
        if known := self.ranks.gather_objects(known)[0]:
            return Examples.from_json(known)
        found = self._gathered(self._own_share(model))
        if kept and self.ranks.rank == 0:
            write_atomically(kept, json.dumps(found.details()))
        return found

    @torch.no_grad()
    def _own_share(self, model: Any) -> dict[int, list[int]]:
        with self.autocast():
            return self.generator.own_share(
                model, [prompt_ids(self.data.split, each.row) for each in self.data.questions]
            )

    def _gathered(self, own: dict[int, list[int]]) -> Examples:
        found = {index: ids for share in self.ranks.gather_objects(own) for index, ids in share.items()}
        tokens = [found[index] for index in sorted(found)] if len(found) == len(self.data.questions) else []
        wording = self.generator.wording
        cut = [index for index, ids in enumerate(tokens) if wording.end(ids) is None]
        return Examples(answers=list(map(wording.text, tokens, self.data.questions)), cut=cut)

    def scored(self, examples: Examples) -> Examples:
        """Rank 0 scores. A scorer may take minutes, so the others wait for a file, and not in a collective."""
        self.scorings += 1
        note, found = self.folder.scored(self.scorings), dict[str, Any]()
        if self.ranks.rank == 0:
            try:
                found = {"rows": {name: self._rows(name, examples.answers) for name in self.on_answers}}
            except (ScorerFailed, ScorerChanged) as error:
                found = {"changed" if isinstance(error, ScorerChanged) else "failed": str(error)}
            note.touch()
        while self.ranks.rank and not note.exists():
            time.sleep(0.01)
        ((outcome, content),) = self.ranks.gather_objects(found)[0].items()
        if outcome in _SCORER_ERRORS:
            raise _SCORER_ERRORS[outcome](content)
        for name, rows in content.items():
            examples = with_rows(examples, name, self.on_answers[name], rows)
        return examples

    def _rows(self, name: str, answers: list[str]) -> list[Any]:
        measure = self.on_answers[name]
        study_folder = Spec.model_validate(self.request.spec).folder
        scoring = Scoring(self.data.questions, Path(self.request.workdir or "."), self.alive, study_folder)
        (rows,), fingerprint = scoring.rows(name, measure, [answers])
        if (self.request.fingerprints or {}).get(name, fingerprint) != fingerprint:
            what = f"The scorer {measure.scorer}" if measure.scorer else "The definition"
            raise ScorerChanged(f"{what} of metrics.{name} has changed since it gave the stored scores.")
        return rows
