"""One attempt at a trial: folds its events into the trial's record, and answers its reports."""

import contextlib
import dataclasses
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sweeper.driver.endings import Cause, Ending
from sweeper.metrics.loss import perplexity
from sweeper.protocol import messages
from sweeper.protocol.examples import Examples
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.messages import (
    Baseline,
    Checkpoint,
    Decision,
    Evaluation,
    Finished,
    Leaving,
    Samples,
    Started,
    State,
    TrainStep,
)
from sweeper.protocol.stopping import divergence_reason
from sweeper.search.trials import Stop
from sweeper.spec.limits import Untuned
from sweeper.spec.settings import Spec
from sweeper.store.records import Point, SavedCheckpoint, TrialRecord

Judge = Callable[[TrialRecord, float | None], Stop | None]


class Attempt:
    """Rebuilt from the record and the folder alone, so any driver can finish what a dead one began."""

    def __init__(self, spec: Spec, study: StudyFolder, trial: TrialRecord) -> None:
        self.spec = spec
        self.trial = trial
        self.folder = study.trial(trial.number).attempt(trial.attempts)
        self.decision = messages.read(self.folder.decision, Decision) or Decision()
        self.ordered_at: float | None = None  # when it was told to end, with nothing to save
        self.paused_at: float | None = None  # or to pause
        self.gone_at: float | None = None
        self.worker = study.worker(trial.worker) if trial.worker else self.folder
        self.baseline: Baseline | None = None
        self.untuned: Untuned = None  # the scores of its variant's untuned model
        self.samples: Samples | None = None
        self.is_often_cut = False  # of its answers, once it has learnt where to stop
        self.unsaved: list[Point] = []
        self.changed = False
        self.started_over = False  # though its script had saved
        self.ending: Ending | None = None  # once it is over

    @property
    def is_completing(self) -> bool:
        """Whether it was told to end early, with its best evaluation."""
        return self.decision.state == "complete"

    @property
    def has_heard_its_end(self) -> bool:
        """Whether a report of its script was answered with the order to stop."""
        return self.decision.stop_at is not None and self.trial.spans[-1].reports >= self.decision.stop_at

    def completion(self) -> Ending:
        """Returns the ending of an attempt that completed its trial, at its end or early by the driver's order."""
        if self.is_completing:
            return Ending("complete", Cause.ORDERED, self.decision.reason)
        return Ending("complete", Cause.FINISHED)

    def listen(self, untuned: Untuned, judge: Judge) -> None:
        trial = self.trial
        self.untuned = untuned or self.untuned
        for event, offset in messages.read_events(self.folder.events, trial.events_read):
            trial.events_read, self.changed = offset, True
            match event:
                case Started():
                    trial.started = event
                    trial.spans[-1].ready = time.time()
                case Baseline():
                    self.baseline = event
                    self.untuned = event.metrics
                case Samples():
                    self.samples = event
                case TrainStep():
                    self.on_step(event)
                case Evaluation():
                    self.on_evaluation(event, (self.untuned or {}).get("eval_loss"), judge)
                case Checkpoint():
                    self.on_checkpoint(event)
                case Leaving():
                    self.catch_up(event.progress)
                    trial.progress = event.progress
                    trial.spans[-1].leaving = time.time()
                case Finished():
                    trial.finished = event

    def on_checkpoint(self, checkpoint: Checkpoint, size: int | None = None) -> None:
        trial = self.trial
        trial.checkpoint = SavedCheckpoint(
            path=checkpoint.path,
            progress=checkpoint.progress,
            cost=checkpoint.cost,
            weights=checkpoint.weights,
            unevaluated=checkpoint.unevaluated,
            points=trial.points,
            layout=trial.spans[-1].layout,
            seconds=trial.seconds - trial.lost_seconds,
            size=size,
        )
        trial.kills = 0

    def catch_up(self, progress: float) -> None:
        """Forgets what a script will report again. Only its first word shows where it went on from."""
        trial = self.trial
        span = trial.spans[-1]
        if self.spec.kind.knows_training or span.heard:
            return
        span.heard = True
        trial.may_redo = 0.0
        if progress <= trial.progress:
            self.started_over = trial.checkpoint is not None and progress <= trial.saved_progress
            trial.history = [point for point in trial.history if point.progress < progress]
            loaded = 0.0 if self.started_over else trial.saved_progress
            trial.lost_progress += trial.progress - max([loaded, *(point.progress for point in trial.history)])

    def on_step(self, step: TrainStep) -> None:
        trial = self.trial
        self.catch_up(step.progress)
        trial.progress, trial.latest = step.progress, _finite(step.metrics)
        if peak := step.metrics.get("peak_memory_bytes"):
            trial.peak_memory_bytes = max(trial.peak_memory_bytes or 0, int(peak))
        self.add_point(Point({**trial.latest, "progress": step.progress, "examples_seen": step.examples}))

    def on_evaluation(self, report: Evaluation, untuned_loss: float | None, judge: Judge) -> None:
        trial, metrics = self.trial, with_objective(report.metrics, self.spec.sweep.metric, self.trial.history)
        if "eval_loss" in metrics and _may_be_a_language_model(self.spec.sweep.metric, metrics):
            metrics.setdefault("perplexity", perplexity([metrics["eval_loss"], 1]))
        trial.spans[-1].reports += 1
        number = trial.spans[-1].reports
        self.catch_up(report.progress)
        # A script that was told to stop may go on regardless. Weights and checkpoints follow all reports.
        is_followed = self.spec.kind.keeps_weights or self.is_completing
        is_followed |= self.decision.park and report.progress > trial.progress
        if self.decision.stop_at is None or number <= self.decision.stop_at or is_followed:
            losses = (point.scores["eval_loss"] for point in trial.history if "eval_loss" in point.scores)
            first_loss = next(losses, None)
            evaluation = {"progress": report.progress, **_finite(metrics)}
            trial.history.append(HistoryPoint.from_json(evaluation))
            trial.progress, trial.eval_tokens = report.progress, report.eval_tokens
            trial.eval_seconds = report.seconds
            examples = Examples.of(report.example_losses, report.details)
            self.add_point(Point({**evaluation, "examples_seen": report.examples}, examples))
            self.is_often_cut = report.progress >= 0.5 and examples.is_often_cut()
            if reason := divergence_reason(self.spec.sweep.metric, metrics, untuned_loss, first_loss):
                self.end("diverged", reason, number)
            elif self.spec.sweep.metric in metrics and (stop := judge(trial, untuned_loss)):
                self.end(stop.state, stop.reason, number)
        self.tell(answered=max(number, self.decision.answered))

    def add_point(self, point: Point) -> None:
        self.unsaved.append(point)
        self.trial.points += 1

    def end(self, state: State, reason: str, at_report: int | None = None) -> None:
        """The first order holds, except that a park gives way to any ending, and a completion to a fault."""
        if self.decision.park:
            holds = state != "paused"
        elif self.is_completing:
            holds = state in ("diverged", "failed", "stopped")
        else:
            holds = self.decision.state is None
        if holds:
            parks = state == "paused"
            self.tell(stop_at=at_report or self.decision.answered + 1, state=state, reason=reason, park=parks)
            self.ordered_at = None if state in ("paused", "complete") else time.monotonic()  # saving may take long

    def tell(self, **changes: Any) -> None:
        self.decision = dataclasses.replace(self.decision, **changes)
        with contextlib.suppress(OSError):  # on a full disk the trial goes on unanswered, and meets it itself
            messages.write(self.folder.decision, self.decision)

    def rewind(self) -> None:
        trial, known = self.trial, self.trial.points
        if self.spec.kind.resumes and not self.spec.kind.knows_training:  # it may have saved more than we know of
            trial.may_redo = max(0.0, trial.progress - trial.saved_progress)
            return
        rewind(trial)
        del self.unsaved[max(0, len(self.unsaved) - (known - self.trial.points)) :]


def rewind(trial: TrialRecord) -> None:
    """Forgets what came after the last checkpoint: the next attempt will report it again."""
    checkpoint = trial.checkpoint
    trial.lost_progress += max(0.0, trial.progress - trial.saved_progress)
    trial.progress = trial.saved_progress
    trial.may_redo = 0.0
    if checkpoint is None:
        trial.lost_seconds = trial.seconds
        trial.points = 0
        trial.history = []
        return
    trial.lost_seconds = trial.seconds - checkpoint.seconds
    trial.points = checkpoint.points
    if checkpoint.unevaluated:
        trial.history = [point for point in trial.history if point.progress < checkpoint.progress]
    else:
        trial.history = [point for point in trial.history if point.progress <= checkpoint.progress]


def with_objective(metrics: Mapping[str, Any], metric: str, history: Sequence[HistoryPoint]) -> dict[str, Any]:
    """A Trainer puts `eval_` before each name. It is taken as the objective unless the script reports that itself."""
    theirs = f"eval_{metric}"
    is_other = any(metric in point.scores and theirs not in point.scores for point in history)
    return ({metric: metrics[theirs]} if theirs in metrics and not is_other else {}) | dict(metrics)


def _may_be_a_language_model(metric: str, metrics: Mapping[str, float]) -> bool:
    """Only then is a script's loss per token, and its exponential a perplexity."""
    classifies = any(
        re.search(r"(?<!token_)accuracy|(^|[_/])(acc|f1|auc|mcc)|precision|recall", name) for name in metrics
    )
    return metric == "perplexity" or (metric in ("eval_loss", "loss") and not classifies)


def _finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
