"""After each step of a trial: reports, evaluates, saves, and obeys the driver."""

import enum
import math
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerCallback

from sweeper.client.channel import Channel
from sweeper.errors import ScorerChanged, ScorerFailed
from sweeper.protocol.examples import Examples
from sweeper.protocol.folders import CheckpointFolder
from sweeper.protocol.messages import Baseline, Checkpoint, Evaluation, Finished, Request, Samples, Started, TrainStep
from sweeper.spec.limits import Rank, rank_within
from sweeper.training import chaining, compat, memory, saving, sharding
from sweeper.training.evaluation.evaluator import Evaluator
from sweeper.training.saving import TrialState

MOST_CURVE_POINTS = 1000
EXPLODED_STEPS = 3


def checkpoint_interval(asked: float, cost: float) -> float:
    """A large model's checkpoint takes minutes. They are spaced out so as to take a twentieth of the time."""
    return max(asked, 19 * cost) if cost > 5 else asked


class Order(enum.IntEnum):
    GO_ON = 0
    CHECKPOINT = 1
    PAUSE = 2
    STOP = 3
    COMPLETE = 4  # early, with the best weights so far


class Ended(Exception):
    """Before the first step, where Trainer cannot be told to stop."""


@dataclass(eq=False)
class TrialCallback(TrainerCallback):
    request: Request
    channel: Channel
    trainer: Any
    evaluator: Evaluator
    state: TrialState
    once_wrapped: Callable[[Any], None]  # is given the trainer, before the first step
    measure_untuned: Callable[[Evaluator, Any, Callable[[], bool]], bool]  # False if it was told to stop
    earlier: chaining.EarlierAdapter | None

    def __post_init__(self) -> None:
        self.settings, self.ranks = self.evaluator.settings, self.evaluator.ranks
        self.feed, self.folder = self.trainer.feed, self.channel.folder
        self.trainable = saving.count_trainable(self.trainer.model)
        self.ending: Finished | None = None
        self.checkpoint = self.request.checkpoint
        self.checkpointed_weights = self.state.best_weights
        self.held: tuple[int, saving.Snapshot] | None = None  # the best step and its adapters, not yet written
        self.last_checkpoint = self.step_started = time.monotonic()
        self.training_seconds = 0.0
        self.tokens = 0
        self.checkpoint_step = self.state.step if self.checkpoint else None
        self.checkpoint_cost = (self.request.saved or {}).get("cost") or 0.0
        self.checkpoint_every = self.settings.sweep.checkpoint_every
        # Most trials are pruned or improve again, so adapters wait in host memory until someone needs them.
        self.holds_weights = not (self.settings.trains_base or self.settings.strategy.is_sharded)
        self.best_step = self.folder.step_of(self.state.best_weights) if self.state.best_weights else None
        self.untuned = self.request.untuned
        self.best_rank = self.rank_of_best()

    def rank(self, scores: Mapping[str, Any]) -> Rank:
        return rank_within(self.settings.objective, self.settings.sweep.limits, scores, self.untuned)

    def rank_of_best(self) -> Rank | None:
        """By the stored history, since a scorer or a limit may have changed while the trial waited."""
        if self.best_step is None:
            return None
        at = self.feed.schedule.progress(self.best_step)
        found = (self.rank(point) for point in self.request.history or () if point["progress"] == at)
        return next(found, (False, self.state.best_cost or 0.0, math.inf))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.once_wrapped(self.trainer)
        strategy, world_size = self.settings.strategy, self.trainer.accelerator.num_processes
        wrapper = sharding.confirm(self.trainer.model_wrapped, strategy, world_size, self.request.world_size)
        compat.allow_accumulation(self.trainer.model_wrapped)
        self.channel.send(Started(world_size, wrapper, bool(self.feed.collator.packing), self.trainable, strategy.name))
        if not self.measure_untuned(self.evaluator, self.trainer, self.goes_on):
            self.ending = Finished("paused")
            raise Ended
        if self.request.measure_baseline:  # fresh adapters change nothing, so this is the untuned model
            baseline = self.baseline()
            self.untuned = baseline.metrics
            self.channel.send(baseline)
        self.last_checkpoint = time.monotonic()
        if self.checkpoint and (self.request.saved or {}).get("unevaluated"):
            self.conclude_step(self.state.step, Order.GO_ON, evaluates=True)
            if self.ending is not None:
                raise Ended

    def goes_on(self) -> bool:
        self.channel.pulse()
        return self.next_order() not in (Order.PAUSE, Order.STOP)

    def baseline(self) -> Baseline:
        data, (metrics, examples) = self.evaluator.data, self.evaluate(untuned=True)
        details = examples.details() | (self.samples() if self.evaluator.only_samples else {})
        groups, *others = (
            np.unique(split.keys(), return_inverse=True)[1].tolist() for split in (data.split, *data.sets.values())
        )
        details["groups"] = dict(zip(data.sets, others, strict=True))
        return Baseline(metrics, examples.losses, data.split.targets.tolist(), groups, details)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.step_started = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        step = self.state.step = state.global_step
        order = self.record_step(step, logs)
        if reason := self.divergence(logs["loss"]):
            self.ending = Finished("diverged", reason=f"{reason} at step {step}")
        elif order == Order.STOP:
            self.ending = Finished("stopped")
        elif order == Order.COMPLETE:
            self.ending = self.complete()
        else:
            self.conclude_step(step, order, self.feed.schedule.crosses(step, self.settings.sweep.evaluate_at))
        control.should_training_stop = self.ending is not None

    def conclude_step(self, step: int, order: Order, evaluates: bool) -> None:
        if evaluates:
            if self.checkpoint_step != step and self.saves_before_evaluating(step):
                self.save_checkpoint(step, unevaluated=True)
            try:
                self.ending, order = self.judge(step, order)
            except (ScorerFailed, ScorerChanged):
                self.save_checkpoint(step, unevaluated=True)
                self.ranks.barrier()
                raise
        if self.ending is None and (order != Order.GO_ON or self.checkpoint_step == step):
            self.save_checkpoint(step)
            self.ending = Finished("paused") if order == Order.PAUSE else None

    def saves_before_evaluating(self, step: int) -> bool:
        """A kill while generating or scoring must cost no training. Slow checkpoints stay spaced out."""
        samples = self.evaluator.only_samples and self.holds_weights and step == self.feed.schedule.steps
        is_due = time.monotonic() - self.last_checkpoint >= checkpoint_interval(0, self.checkpoint_cost)
        return bool(self.ranks.agree(is_due)) and (samples or bool(self.evaluator.on_answers))

    def record_step(self, step: int, logs: dict[str, float]) -> Order:
        schedule = self.feed.schedule
        self.training_seconds += time.monotonic() - self.step_started - self.feed.probe_seconds
        self.feed.probe_seconds = 0.0
        self.tokens += int(self.feed.split.sizes[schedule.rows(step - 1)].sum())
        memory.check_cap(self.ranks.device, self.settings.resources.max_memory)
        order, raw, peak = zip(
            *self.ranks.gather(self.next_order(), self.feed.raw_tokens, memory.peak_bytes(self.ranks.device)),
            strict=True,
        )
        if step % math.ceil(schedule.steps / MOST_CURVE_POINTS) == 0 or step in (1, schedule.steps):
            metrics = {
                "train_loss": logs["loss"],
                "learning_rate": logs["learning_rate"],
                "grad_norm": logs.get("grad_norm"),
                "tokens_per_second": self.tokens / self.training_seconds,
                "raw_tokens_per_second": sum(raw) / self.training_seconds,
                "peak_memory_bytes": max(peak),
            }
            known = {name: value for name, value in metrics.items() if value is not None}
            self.channel.send(TrainStep(schedule.progress(step), known, schedule.seen(step)))
            print(f"step {step}/{schedule.steps}: loss {logs['loss']:.4f}", flush=True)
        self.channel.pulse()
        return Order(int(order[0]))

    def next_order(self) -> Order:
        if self.ranks.rank:
            return Order.GO_ON
        decision = self.channel.decision()
        if decision.stop_at is not None and not decision.park:
            return Order.COMPLETE if decision.state == "complete" else Order.STOP
        if decision.pause or decision.park:
            return Order.PAUSE
        due = time.monotonic() - self.last_checkpoint >= self.checkpoint_every
        return Order.CHECKPOINT if due else Order.GO_ON

    def divergence(self, loss: float) -> str | None:
        if not math.isfinite(loss):
            return f"the training loss became {loss}"
        state = self.state
        state.first_loss = loss if state.first_loss is None else state.first_loss
        limit = self.feed.loss.limit(state.first_loss, len(self.trainer.processing_class))
        state.exploded_steps = state.exploded_steps + 1 if loss > limit else 0
        if state.exploded_steps >= EXPLODED_STEPS:
            return f"the training loss exploded from {state.first_loss:.3g} to {loss:.3g}"
        return None

    def evaluate(self, kept: Path | None = None, untuned: bool = False) -> tuple[dict[str, float], Examples]:
        found = self.evaluator.evaluate(self.trainer.model, self.trainer.model_wrapped, kept, untuned)
        sharding.reshard(self.trainer.model)
        return found

    def samples(self) -> dict[str, Any]:
        found = self.evaluator.samples(self.trainer.model)
        sharding.reshard(self.trainer.model)
        return found.details()

    def judge(self, step: int, order: Order) -> tuple[Finished | None, Order]:
        """Evaluates, hears the order that now holds, and keeps the weights if they would be the trial's result."""
        schedule, sweep, state = self.feed.schedule, self.settings.sweep, self.state
        began = time.monotonic()
        own = CheckpointFolder(self.folder.trial.path / (self.checkpoint or ""))
        metrics, examples = self.evaluate(own.answers if self.checkpoint_step == step else None)
        print(f"evaluation at {schedule.progress(step):.0%}: {metrics}", flush=True)
        targets, seconds = int(self.evaluator.data.split.targets.sum()), time.monotonic() - began
        report = Evaluation(
            schedule.progress(step), metrics, schedule.seen(step), targets, examples.losses, seconds, examples.details()
        )
        goes_on = self.ranks.rank > 0 or self.channel.report(report)
        order = Order(self.ranks.agree(order if goes_on else self.next_order()))
        if order == Order.STOP:
            return Finished("stopped"), order
        if not all(map(math.isfinite, metrics.values())):
            return Finished("diverged", reason=f"the eval loss became {metrics['eval_loss']}"), order
        rank = self.rank(metrics)
        improved = self.best_rank is None or rank < self.best_rank
        if improved if sweep.select == "best" else step == schedule.steps:
            state.best_cost, self.best_rank, self.best_step, self.held = rank[1], rank, step, None
            if step < schedule.steps and self.holds_weights:
                self.held = step, saving.Snapshot(self.trainer.model if self.ranks.rank == 0 else None)
            else:
                self.save_weights(step)
            if self.evaluator.only_samples and not self.holds_weights:  # these weights cannot be brought back later
                self.channel.send(Samples(schedule.progress(step), self.samples()))
        return self.complete() if step == schedule.steps or order == Order.COMPLETE else None, order

    def complete(self) -> Finished:
        self.save_held()
        at = None if self.best_step is None else self.feed.schedule.progress(self.best_step)
        if self.evaluator.only_samples and self.holds_weights and at is not None:
            best = self.folder.trial.path / str(self.state.best_weights)
            if self.best_step != self.state.step and self.earlier:
                chaining.load_own_part(self.trainer.model, best)
            elif self.best_step != self.state.step:
                self.trainer.load_adapter(str(best))
            self.channel.send(Samples(at, self.samples()))
        return Finished("complete", self.state.best_weights, selected_at=at)

    def save_held(self) -> None:
        if self.held is not None:
            (step, snapshot), self.held = self.held, None
            with snapshot.in_place():
                self.save_weights(step)

    def save_weights(self, step: int) -> None:
        partial, final = self.folder.scratch / "weights", self.folder.weights(step)
        self.trainer.save_model(str(partial))

        def finish() -> None:
            (partial / "training_args.bin").unlink(missing_ok=True)  # a pickle, which may also hold a Hub token
            saving.check_whole(partial, self.trainable)
            if self.earlier and not self.settings.trains_base:
                self.earlier.join(partial)
            saving.publish(partial, final)

        self.on_first_rank(finish)
        superseded = self.state.best_weights
        self.state.best_weights = str(final.relative_to(self.folder.trial.path))
        self.remove(superseded if superseded != self.checkpointed_weights else None)

    def save_checkpoint(self, step: int, unevaluated: bool = False) -> None:
        """One that was written just before this step's evaluation is only announced again."""
        began, previous = time.monotonic(), self.checkpoint
        self.save_held()
        if self.checkpoint_step != step:
            self.checkpoint, self.checkpoint_step = self.write_checkpoint(step), step
            self.checkpoint_cost = time.monotonic() - began
        progress, best = self.feed.schedule.progress(step), self.state.best_weights
        self.channel.send(Checkpoint(str(self.checkpoint), progress, self.checkpoint_cost, best, unevaluated))
        self.remove(previous if previous != self.checkpoint else None)
        self.remove(self.checkpointed_weights if self.checkpointed_weights != best else None)
        self.checkpointed_weights, self.last_checkpoint = best, time.monotonic()
        self.checkpoint_every = checkpoint_interval(self.settings.sweep.checkpoint_every, self.checkpoint_cost)

    def write_checkpoint(self, step: int) -> str:
        partial, final = self.folder.scratch / f"checkpoint-{step}", self.folder.checkpoint(step)
        self.trainer.save_checkpoint()

        def finish() -> None:
            self.state.save(partial)
            saving.publish(partial, final)

        self.on_first_rank(finish)
        return str(final.relative_to(self.folder.trial.path))

    def on_first_rank(self, work: Callable[[], None]) -> None:
        self.ranks.barrier()
        if self.ranks.rank == 0:
            work()
        self.ranks.barrier()

    def remove(self, path: str | None) -> None:
        """Only this attempt's own files: a driver that lost its lease must not touch its successor's."""
        if path and self.ranks.rank == 0 and (self.folder.trial.path / path).parent == self.folder.path:
            shutil.rmtree(self.folder.trial.path / path, ignore_errors=True)
