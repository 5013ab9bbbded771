"""What a trial tells the driver, apart from its evaluations and checkpoints."""

import math

import numpy as np

from sweeper.client.channel import Channel
from sweeper.data.tokens.token_files import Split
from sweeper.protocol.messages import Baseline, Samples, Started, TrainStep
from sweeper.training import memory
from sweeper.training.evaluation.evaluator import Scores
from sweeper.training.step import Step
from sweeper.training.trial import Trial

MOST_CURVE_POINTS = 1000


class Reporter:
    """Every rank must make each call, though only rank 0's channel speaks."""

    def __init__(self, trial: Trial, channel: Channel) -> None:
        self.trial = trial
        self.channel = channel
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

    def step(self, step: Step) -> float:
        """Reports the step that was just taken, and returns its loss over all ranks."""
        trial = self.trial
        device = trial.ranks.device
        memory.check_cap(device, trial.settings.resources.max_memory)
        by_rank = trial.ranks.gather(step.loss, step.raw_tokens, memory.peak_bytes(device))
        losses, raw_tokens, peaks = zip(*by_rank, strict=True)
        loss = sum(losses) / len(losses)
        rows = trial.schedule.rows(trial.state.step - 1)
        self.training_seconds += step.seconds
        self.tokens += int(trial.worker.train_split.sizes[rows].sum())
        self.raw_tokens += sum(raw_tokens)
        if self._is_on_curve():
            metrics = {"train_loss": loss, "learning_rate": step.learning_rate}
            if step.grad_norm is not None:
                metrics["grad_norm"] = step.grad_norm
            metrics["tokens_per_second"] = self.tokens / self.training_seconds
            metrics["raw_tokens_per_second"] = self.raw_tokens / self.training_seconds
            metrics["peak_memory_bytes"] = max(peaks)
            self.channel.send(TrainStep(trial.progress, metrics, trial.schedule.seen(trial.state.step)))
            print(f"step {trial.state.step}/{trial.schedule.steps}: loss {loss:.4f}", flush=True)
        self.channel.pulse()
        return loss

    def samples(self, progress: float) -> None:
        """Reports a few answers of the present weights, which are those of the evaluation at `progress`."""
        self.channel.send(Samples(progress, self.trial.sample_answers().details()))

    def _is_on_curve(self) -> bool:
        step = self.trial.state.step
        last_step = self.trial.schedule.steps
        return step in (1, last_step) or step % math.ceil(last_step / MOST_CURVE_POINTS) == 0


def _prompt_groups(split: Split) -> list[int]:
    """Numbers the examples, so that those with equal prompts share a number."""
    _, groups = np.unique(split.keys(), return_inverse=True)
    return list(groups.tolist())
