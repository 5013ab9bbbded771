"""After each step of a trial: reports, evaluates, saves, and obeys the driver."""

import enum
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import TrainerCallback

from sweeper.client.channel import Channel
from sweeper.protocol.messages import Baseline, Checkpoint, Evaluation, Finished, Request, Started, TrainStep
from sweeper.training import compat, memory, saving, sharding
from sweeper.training.evaluation import Evaluator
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


@dataclass(eq=False)
class TrialCallback(TrainerCallback):
    request: Request
    channel: Channel
    trainer: Any
    evaluator: Evaluator
    state: TrialState
    once_wrapped: Callable[[Any], None]  # is given the trainer, before the first step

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
        self.checkpoint_every = self.settings.sweep.checkpoint_every

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.once_wrapped(self.trainer)
        strategy, world_size = self.settings.strategy, self.trainer.accelerator.num_processes
        wrapper = sharding.confirm(self.trainer.model_wrapped, strategy, world_size, self.request.world_size)
        compat.allow_accumulation(self.trainer.model_wrapped)
        self.channel.send(Started(world_size, wrapper, bool(self.feed.collator.packing), self.trainable, strategy.name))
        if self.request.measure_baseline:  # fresh adapters change nothing, so this is the untuned model
            split = self.evaluator.split
            groups = np.unique(split.keys(), return_inverse=True)[1]
            self.channel.send(Baseline(*self.evaluate(), split.targets.tolist(), groups.tolist()))
        self.last_checkpoint = time.monotonic()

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
        elif self.feed.schedule.crosses(step, self.settings.sweep.evaluate_at):
            self.ending, order = self.judge(step, order)
        if self.ending is None and order != Order.GO_ON:
            self.save_checkpoint(step)
            self.ending = Finished("paused") if order == Order.PAUSE else None
        control.should_training_stop = self.ending is not None

    def record_step(self, step: int, logs: dict[str, float]) -> Order:
        schedule = self.feed.schedule
        self.training_seconds += time.monotonic() - self.step_started - self.feed.probe_seconds
        self.feed.probe_seconds = 0.0
        self.tokens += int(self.feed.split.lengths[schedule.rows(step - 1)].sum())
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
        # One batch's loss is noisy, so it must also be worse than guessing, and stay so.
        limit = max(2 * state.first_loss, math.log(len(self.trainer.processing_class)))
        state.exploded_steps = state.exploded_steps + 1 if loss > limit else 0
        if state.exploded_steps >= EXPLODED_STEPS:
            return f"the training loss exploded from {state.first_loss:.3g} to {loss:.3g}"
        return None

    def evaluate(self) -> tuple[dict[str, float], list[float]]:
        trainer = self.trainer
        found = self.evaluator.evaluate(trainer.model, trainer.model_wrapped, trainer.accelerator.autocast)
        sharding.reshard(trainer.model)
        return found

    def judge(self, step: int, order: Order) -> tuple[Finished | None, Order]:
        """Evaluates, hears the order that now holds, and keeps the weights if they would be the trial's result."""
        schedule, sweep, state = self.feed.schedule, self.settings.sweep, self.state
        began = time.monotonic()
        metrics, losses = self.evaluate()
        print(f"evaluation at {schedule.progress(step):.0%}: {metrics}", flush=True)
        targets = self.evaluator.targets
        report = Evaluation(
            schedule.progress(step), metrics, schedule.seen(step), targets, losses, time.monotonic() - began
        )
        goes_on = self.ranks.rank > 0 or self.channel.report(report)
        order = Order(self.ranks.agree(order if goes_on else self.next_order()))
        if order == Order.STOP:
            return Finished("stopped"), order
        if not all(map(math.isfinite, metrics.values())):
            return Finished("diverged", reason=f"the eval loss became {metrics['eval_loss']}"), order
        cost = self.settings.objective.cost(metrics[sweep.metric])
        improved = state.best_cost is None or cost < state.best_cost
        if improved if sweep.select == "best" else step == schedule.steps:
            state.best_cost, self.held = cost, None
            # Most trials are pruned or improve again, so adapters wait in host memory until someone needs them.
            if step < schedule.steps and not (self.settings.trains_base or self.settings.strategy.is_sharded):
                self.held = step, saving.Snapshot(self.trainer.model if self.ranks.rank == 0 else None)
            else:
                self.save_weights(step)
        return self.complete() if step == schedule.steps or order == Order.COMPLETE else None, order

    def complete(self) -> Finished:
        self.save_held()
        return Finished("complete", self.state.best_weights)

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
            saving.publish(partial, final)

        self.on_first_rank(finish)
        superseded = self.state.best_weights
        self.state.best_weights = str(final.relative_to(self.folder.trial.path))
        self.remove(superseded if superseded != self.checkpointed_weights else None)

    def save_checkpoint(self, step: int) -> None:
        began = time.monotonic()
        self.save_held()
        partial, final = self.folder.scratch / f"checkpoint-{step}", self.folder.checkpoint(step)
        self.trainer.save_checkpoint()

        def finish() -> None:
            self.state.save(partial)
            saving.publish(partial, final)

        self.on_first_rank(finish)
        previous, self.checkpoint = self.checkpoint, str(final.relative_to(self.folder.trial.path))
        progress, cost = self.feed.schedule.progress(step), time.monotonic() - began
        self.channel.send(Checkpoint(self.checkpoint, progress, cost, self.state.best_weights))
        self.remove(previous)
        self.remove(self.checkpointed_weights if self.checkpointed_weights != self.state.best_weights else None)
        self.checkpointed_weights = self.state.best_weights
        self.last_checkpoint = time.monotonic()
        self.checkpoint_every = checkpoint_interval(self.settings.sweep.checkpoint_every, self.last_checkpoint - began)

    def on_first_rank(self, work: Callable[[], None]) -> None:
        self.ranks.barrier()
        if self.ranks.rank == 0:
            work()
        self.ranks.barrier()

    def remove(self, path: str | None) -> None:
        """Only this attempt's own files: a driver that lost its lease must not touch its successor's."""
        if path and self.ranks.rank == 0 and (self.folder.trial.path / path).parent == self.folder.path:
            shutil.rmtree(self.folder.trial.path / path, ignore_errors=True)
