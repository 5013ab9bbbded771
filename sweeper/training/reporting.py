"""What a trial tells the driver, apart from its evaluations and checkpoints."""

import math
import time

import numpy as np

from sweeper.client.channel import Channel
from sweeper.data.tokens.token_files import Split
from sweeper.protocol.messages import Baseline, Compilation, Samples, Started, TrainStep
from sweeper.training import memory
from sweeper.training.evaluation.evaluator import Scores
from sweeper.training.step import Step
from sweeper.training.trial import Trial

MOST_CURVE_POINTS = 1000
REPORT_EVERY_SECONDS = 0.5  # A report waits for the device, which then idles until the next step is queued.


class Reporter:
    """Every rank must make each call, though only rank 0's channel speaks."""

    def __init__(self, trial: Trial, channel: Channel) -> None:
        self.trial = trial
        self.channel = channel
        self.unreported: list[Step] = []
        self.steps_between_reports = 1
        self.step_seconds = 0.0  # of the steps that were last reported, on the slowest rank
        self.last_compilation: Compilation | None = None
        self.training_seconds = 0.0
        self.tokens = 0
        self.raw_tokens = 0.0

    def started(self) -> None:
        trial = self.trial
        started = Started(
            world_size=trial.ranks.size,
            wrapper=type(trial.engine.wrapped).__name__,
            packing=bool(trial.worker.collator.packing),
            trainable_parameters=trial.trainable_parameters,
            strategy=trial.settings.strategy.name,
            unpacked=trial.worker.is_unpacked,
        )
        self.channel.send(started)

    def baseline(self) -> Scores:
        """Measures and reports the untuned model's scores, and returns them."""
        data = self.trial.worker.eval_data
        metrics, examples = self.trial.evaluate_untuned()
        details = examples.details()
        if self.trial.evaluator.answers_are_only_samples:
            details |= self.trial.sample_answers().details()
        details["groups"] = {name: _prompt_groups(split) for name, split in data.loss_sets.items()}
        baseline = Baseline(
            metrics=metrics,
            example_losses=examples.losses,
            example_targets=data.split.targets.tolist(),
            example_groups=_prompt_groups(data.split),
            details=details,
        )
        self.channel.send(baseline)
        return metrics

    def add(self, step: Step) -> None:
        self.unreported.append(step)

    def is_due(self) -> bool:
        """Goes by a count of steps that the ranks have agreed on. By their clocks they would part ways."""
        return len(self.unreported) >= self.steps_between_reports

    def report_steps(self) -> None:
        """Waits for the device, and reports each step since the last call. Raises `Diverged` at one that shows it."""
        trial = self.trial
        ranks = trial.ranks
        steps = self.unreported
        self.unreported = []
        began = time.monotonic()
        own_losses = [step.loss.item() for step in steps]
        own_seconds = sum(step.seconds for step in steps) + time.monotonic() - began
        memory.check_cap(ranks.device, trial.settings.resources.max_memory)
        raw_tokens = sum(step.raw_tokens for step in steps)
        by_rank = ranks.gather(own_seconds, raw_tokens, memory.peak_bytes(ranks.device), *own_losses)
        seconds, raw_tokens_by_rank, peaks, *losses = zip(*by_rank, strict=True)
        self._count(steps, seconds=max(seconds), raw_tokens=sum(raw_tokens_by_rank))
        for step, by_ranks in zip(steps, losses, strict=True):
            loss = sum(by_ranks) / ranks.size
            if self._is_on_curve(step.number):
                self._send_step(step, loss, peak_bytes=max(peaks))
            trial.check_divergence(loss, step.number)
        self._report_compilation()
        self.channel.pulse()

    def _count(self, steps: list[Step], seconds: float, raw_tokens: float) -> None:
        """Adds up the steps' time and tokens, and settles how many steps come before the next report."""
        trial = self.trial
        self.tokens += sum(step.tokens for step in steps)
        self.raw_tokens += raw_tokens
        self.training_seconds += seconds
        self.step_seconds = seconds / len(steps)
        interval = min(REPORT_EVERY_SECONDS, trial.settings.sweep.checkpoint_every)
        fitting = max(1, int(interval / self.step_seconds))
        self.steps_between_reports = min(fitting, 2 * self.steps_between_reports)

    def _send_step(self, step: Step, loss: float, peak_bytes: float) -> None:
        schedule = self.trial.schedule
        metrics = {"train_loss": loss, "learning_rate": step.learning_rate, **step.metrics}
        if step.grad_norm is not None:
            metrics["grad_norm"] = float(step.grad_norm)
        metrics["tokens_per_second"] = self.tokens / self.training_seconds
        metrics["raw_tokens_per_second"] = self.raw_tokens / self.training_seconds
        metrics["peak_memory_bytes"] = peak_bytes
        self.channel.send(TrainStep(schedule.progress(step.number), metrics, schedule.seen(step.number)))
        others = "".join(f", {name.removeprefix('train/')} {value:.4g}" for name, value in step.metrics.items())
        print(f"step {step.number}/{self.trial.last_step}: loss {loss:.4f}{others}", flush=True)

    def _report_compilation(self) -> None:
        """Tells whether the layers run compiled, whenever that changes. Each rank has proved its own."""
        layers = self.trial.worker.compiled_layers
        by_rank = self.trial.ranks.gather(layers.has_run, layers.refusal is not None)
        refusing = [rank for rank, (_, refuses) in enumerate(by_rank) if refuses]
        compilation = Compilation(compiled=any(has_run for has_run, _ in by_rank))
        if refusing:
            compilation = Compilation(False, layers.refusal or f"the log of rank {refusing[0]} says why.")
        if compilation != self.last_compilation:
            self.last_compilation = compilation
            self.channel.send(compilation)

    def samples(self, progress: float) -> None:
        """Reports a few answers of the present weights, which are those of the evaluation at `progress`."""
        self.channel.send(Samples(progress, self.trial.sample_answers().details()))

    def _is_on_curve(self, step: int) -> bool:
        last_step = self.trial.last_step
        return step in (1, last_step) or step % math.ceil(last_step / MOST_CURVE_POINTS) == 0


def _prompt_groups(split: Split) -> list[int]:
    """Numbers the examples, so that those with equal prompts share a number."""
    _, groups = np.unique(split.keys(), return_inverse=True)
    return list(groups.tolist())
