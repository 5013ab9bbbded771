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
from sweeper.protocol.checkpoints import SavedCheckpoint
from sweeper.protocol.examples import Examples
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.history import HistoryPoint
from sweeper.protocol.messages import (
    Baseline,
    Checkpoint,
    Compilation,
    Decision,
    Evaluation,
    Event,
    Finished,
    Leaving,
    Samples,
    Started,
    State,
    TrainStep,
)
from sweeper.protocol.stopping import divergence_reason, regression_divergence_reason
from sweeper.search.trials import Stop
from sweeper.spec.limits import Untuned
from sweeper.spec.objectives import REGRESSION
from sweeper.spec.settings import Spec
from sweeper.store.records import Point, TrialRecord

Judge = Callable[[TrialRecord, float | None], Stop | None]  # takes the trial, and its untuned model's loss

_CLASSIFIER_METRIC = re.compile(r"(?<!token_)accuracy|(^|[_/])(acc|f1|auc|mcc)|precision|recall")


class Attempt:
    """One attempt. It is built from the record and the folder alone, so any driver can finish what a dead one began."""

    def __init__(self, spec: Spec, study: StudyFolder, trial: TrialRecord) -> None:
        self.spec = spec
        self.trial = trial
        self.folder = study.trial(trial.number).attempt(trial.attempts)
        self.decision = messages.read(self.folder.decision, Decision) or Decision()
        self.ordered_at: float | None = None  # when it was told to end, with nothing to save
        self.paused_at: float | None = None  # or to pause
        self.gone_at: float | None = None  # when its worker was first seen to have ended
        self.worker = study.worker(trial.worker) if trial.worker else self.folder
        self.baseline: Baseline | None = None
        self.untuned: Untuned = None  # the scores of its variant's untuned model
        self.samples: Samples | None = None
        self.is_often_cut = False  # of its answers, once it has learnt where to stop
        self.unsaved: list[Point] = []  # the end of its curve, which the store does not have yet
        self.changed = False  # since it was last saved
        self.started_over = False  # though its script had saved
        self.peak_bytes: int | None = None  # on one device, once that includes an evaluation
        self.compile_refusal: str | None = None  # why its layers are not compiled, though they were meant to be
        self.ending: Ending | None = None  # once it is over

    @property
    def is_completing(self) -> bool:
        """Tells whether it was told to end early, with its best evaluation."""
        return self.decision.state == "complete"

    @property
    def has_heard_its_end(self) -> bool:
        """Tells whether a report of its script was answered with the order to stop."""
        return self.decision.stop_at is not None and self.trial.spans[-1].reports >= self.decision.stop_at

    @property
    def was_told_to_leave(self) -> bool:
        """Tells whether an order of the driver's accounts for its program's exit."""
        if self.decision.pause:
            return True
        if self.is_completing:
            return self.has_heard_its_end
        return self.decision.state is not None

    def completion(self) -> Ending:
        """Returns the ending of an attempt that completed its trial, at its end or early by the driver's order."""
        if self.is_completing:
            return Ending("complete", Cause.ORDERED, self.decision.reason)
        return Ending("complete", Cause.FINISHED)

    def listen(self, untuned: Untuned, judge: Judge) -> None:
        """Handles the events that have come since the last call. `judge` says at each evaluation whether to stop."""
        self.untuned = untuned or self.untuned
        for event, offset in messages.read_events(self.folder.events, self.trial.events_read):
            self.trial.events_read = offset
            self.changed = True
            self.handle(event, judge)

    def handle(self, event: Event, judge: Judge) -> None:
        trial = self.trial
        match event:
            case Started():
                trial.started = event
                trial.spans[-1].ready = time.time()
            case Compilation():
                trial.compiled = event.compiled
                self.compile_refusal = event.refusal
            case Baseline():
                self.baseline = event
                self.untuned = event.metrics
            case Samples():
                self.samples = event
            case TrainStep():
                self.on_step(event)
            case Evaluation():
                self.on_evaluation(event, judge)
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
        if progress > trial.progress:
            return
        self.started_over = trial.checkpoint is not None and progress <= trial.saved_progress
        trial.history = [point for point in trial.history if point.progress < progress]
        loaded = 0.0 if self.started_over else trial.saved_progress
        kept = max([loaded, *(point.progress for point in trial.history)])
        trial.lost_progress += trial.progress - kept

    def on_step(self, step: TrainStep) -> None:
        trial = self.trial
        self.catch_up(step.progress)
        trial.progress = step.progress
        trial.latest = _finite(step.metrics)
        self.note_peak(step.metrics.get("peak_memory_bytes"))
        self.add_point(Point({**trial.latest, "progress": step.progress, "examples_seen": step.examples}))

    def note_peak(self, peak_bytes: float | None) -> None:
        if peak_bytes:
            self.trial.peak_memory_bytes = max(self.trial.peak_memory_bytes or 0, int(peak_bytes))

    def on_evaluation(self, report: Evaluation, judge: Judge) -> None:
        """Records an evaluation, has it judged, and answers it."""
        metrics = self.metrics_of(report)
        self.peak_bytes = report.peak_memory_bytes
        self.note_peak(report.peak_memory_bytes)
        span = self.trial.spans[-1]
        span.reports += 1
        number = span.reports
        self.catch_up(report.progress)
        if self.counts(report, number):
            first_loss = _first_loss(self.trial.history)
            self.record(report, metrics)
            self.end_if_needed(metrics, number, first_loss, judge)
        self.tell(answered=max(number, self.decision.answered))

    def metrics_of(self, report: Evaluation) -> dict[str, Any]:
        """Returns a report's metrics, with those that follow from them."""
        metric = self.spec.sweep.metric
        metrics = with_objective(report.metrics, metric, self.trial.history)
        has_head = self.spec.train.task.has_head
        if "eval_loss" in metrics and not has_head and _may_be_a_language_model(metric, metrics):
            metrics.setdefault("perplexity", perplexity([metrics["eval_loss"], 1]))
        return metrics

    def counts(self, report: Evaluation, number: int) -> bool:
        """Tells whether the attempt's report of that number belongs in the trial's history."""
        if self.decision.stop_at is None or number <= self.decision.stop_at:
            return True
        # A script that was told to stop may go on regardless. Weights and checkpoints follow all reports.
        if self.spec.kind.keeps_weights or self.is_completing:
            return True
        return self.decision.park and report.progress > self.trial.progress

    def record(self, report: Evaluation, metrics: Mapping[str, float]) -> None:
        trial = self.trial
        evaluation = {"progress": report.progress, **_finite(metrics)}
        trial.history.append(HistoryPoint.from_json(evaluation))
        trial.progress = report.progress
        trial.eval_tokens = report.eval_tokens
        trial.eval_seconds = report.seconds
        examples = Examples.of(report.example_losses, report.details)
        self.add_point(Point({**evaluation, "examples_seen": report.examples}, examples))
        self.is_often_cut = report.progress >= 0.5 and examples.is_often_cut()

    def end_if_needed(self, metrics: Mapping[str, float], number: int, first_loss: float | None, judge: Judge) -> None:
        """Ends the attempt at its report of that number, if that shows divergence or the search says so."""
        metric = self.spec.sweep.metric
        untuned_loss = (self.untuned or {}).get("eval_loss")
        if self.spec.train.task.learns_from_rewards:  # it may rightly leave the references' wording far behind
            reason = divergence_reason(metric, metrics, untuned_loss=None, first_loss=None)
        elif self.spec.train.task is REGRESSION:
            reason = regression_divergence_reason(metric, metrics, untuned_loss)
        else:
            reason = divergence_reason(metric, metrics, untuned_loss, first_loss)
        if reason:
            self.end("diverged", reason, at_report=number)
        elif metric in metrics and (stop := judge(self.trial, untuned_loss)):
            self.end(stop.state, stop.reason, at_report=number)

    def add_point(self, point: Point) -> None:
        self.unsaved.append(point)
        self.trial.points += 1

    def mark_saved(self) -> None:
        """Notes that the store now holds all that was heard."""
        self.unsaved = []
        self.samples = None
        self.changed = False

    def end(self, state: State, reason: str, at_report: int | None = None) -> None:
        """Orders the attempt to end in that state, at the given report or else at its next."""
        if not self.takes_order(state):
            return
        stop_at = at_report or self.decision.answered + 1
        self.tell(stop_at=stop_at, state=state, reason=reason, park=state == "paused")
        if state in ("paused", "complete"):
            self.ordered_at = None  # saving may take long
        else:
            self.ordered_at = time.monotonic()

    def takes_order(self, state: State) -> bool:
        """Tells whether an order to end in that state holds.

        The first order holds, except that a park gives way to any ending, and a completion to a fault.
        """
        if self.decision.park:
            return state != "paused"
        if self.is_completing:
            return state in ("diverged", "failed", "stopped")
        return self.decision.state is None

    def tell(self, **changes: Any) -> None:
        """Changes those fields of the decision, and writes it for the trial to read."""
        self.decision = dataclasses.replace(self.decision, **changes)
        with contextlib.suppress(OSError):  # on a full disk the trial goes on unanswered, and meets it itself
            messages.write(self.folder.decision, self.decision)

    def rewind(self) -> None:
        """Takes a paused trial back to where its next attempt will begin."""
        trial = self.trial
        if self.spec.kind.resumes and not self.spec.kind.knows_training:  # it may have saved more than we know of
            trial.may_redo = max(0.0, trial.progress - trial.saved_progress)
            return
        points_before = trial.points
        rewind(trial)
        forgotten = points_before - trial.points
        del self.unsaved[max(0, len(self.unsaved) - forgotten) :]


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
    """Returns the metrics, with `eval_<metric>` standing for the objective unless the script reports that itself.

    A Trainer puts `eval_` before each name.
    """
    prefixed = f"eval_{metric}"
    reports_it_itself = any(metric in point.scores and prefixed not in point.scores for point in history)
    if prefixed in metrics and not reports_it_itself:
        return {metric: metrics[prefixed], **metrics}
    return dict(metrics)


def _first_loss(history: Sequence[HistoryPoint]) -> float | None:
    losses = (point.scores["eval_loss"] for point in history if "eval_loss" in point.scores)
    return next(losses, None)


def _may_be_a_language_model(metric: str, metrics: Mapping[str, float]) -> bool:
    """Tells whether a script's loss may be per token. Only then is its exponential a perplexity."""
    classifies = any(_CLASSIFIER_METRIC.search(name) for name in metrics)
    return metric == "perplexity" or (metric in ("eval_loss", "loss") and not classifies)


def _finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
