"""One step of `grpo`. Each rank has whole groups, so it needs nothing of its peers but their count of tokens.

The ranks may run different numbers of micro-batches, since no backward pass here exchanges gradients.
"""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from sweeper.data.questions import prompt_ids
from sweeper.data.tokens.token_files import Tokens
from sweeper.errors import ScorerFailed
from sweeper.metrics.rewards import Rewards
from sweeper.protocol import curves
from sweeper.spec.objectives import REWARD
from sweeper.training.batching.collator import Batch
from sweeper.training.batching.schedule import deal
from sweeper.training.batching.transfer import to_device
from sweeper.training.failures import Diverged
from sweeper.training.kernels.layers import adapters_off
from sweeper.training.objectives import sft
from sweeper.training.objectives.grpo import Grpo, kl_estimates
from sweeper.training.policy.means import Means, over_ranks
from sweeper.training.policy.rollouts import Group, Rollouts
from sweeper.training.step import Step, Stepper
from sweeper.training.trial import Trial


@dataclass(frozen=True)
class _Sample:
    tokens: Tokens
    advantage: float


class PolicyStepper(Stepper):
    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.train = trial.settings.train
        self.loss = Grpo(self.train)
        parts = trial.settings.measures[REWARD].parts
        self.rewards = Rewards(parts, Path(trial.request.workdir or "."), trial.worker.eval_data.questions)
        evaluating = trial.evaluator.generator
        self.max_new_tokens = evaluating.max_new_tokens
        generator = replace(evaluating, batch_size=functools.partial(trial.sizes.for_sampling, self.max_new_tokens))
        self.rollouts = Rollouts(self.split, generator, self.rewards, self.train.group_size, self.train.temperature)

    def close(self) -> None:
        self.rewards.close()

    def step(self) -> Step:
        """If a reward fails on any rank, all raise `ScorerFailed`, and the weights are as they were."""
        trial = self.trial
        began = time.monotonic()
        raw_tokens_before = self.raw_tokens
        step_rows = trial.schedule.rows(trial.state.step)
        groups = self._sample(step_rows)
        own_tokens = sum(sum(group.lengths) for group in groups)
        tokens = int(sum(count for (count,) in trial.ranks.gather(own_tokens)))
        divisor = self.loss.divisor(len(step_rows) * self.train.group_size, tokens, self.max_new_tokens)

        means = Means()
        failure = None
        try:
            loss = self._learn_from(groups, divisor, means)
        except ScorerFailed as error:
            failure = error
        metrics = self._gathered(means, failure)

        self._end_backward_passes()
        learning_rate = self.engine.learning_rate
        grad_norm = self.engine.step()
        trial.state.step += 1
        self.steps_taken += 1
        return Step(
            number=trial.state.step,
            loss=loss,
            grad_norm=grad_norm,
            learning_rate=learning_rate,
            seconds=time.monotonic() - began,
            tokens=tokens,
            raw_tokens=own_tokens + self.raw_tokens - raw_tokens_before,
            metrics=metrics,
        )

    def compile_if_it_repays(self, step_seconds: float) -> None:
        """Never does: sampling takes most of a step, and cannot use that code."""

    def _sample(self, step_rows: np.ndarray) -> list[Group]:
        trial = self.trial
        step = trial.state.step
        by_length = step_rows[np.argsort(-self.split.prompt_lengths[step_rows], kind="stable")]
        own_rows = by_length[trial.ranks.rank :: trial.ranks.size].tolist()
        epoch = trial.schedule.seen(step) / len(self.split)
        trainer_state = {"global_step": step, "max_steps": trial.schedule.steps, "epoch": epoch}
        self.engine.wrapped.eval()
        with self.engine.accelerator.autocast():
            return self.rollouts.sample(self.engine.model, own_rows, trial.settings.seed, trainer_state)

    def _gathered(self, means: Means, failure: ScorerFailed | None) -> dict[str, float]:
        """Returns the step's curves, or raises what any rank has met."""
        by_rank, failures = zip(*self.trial.ranks.gather_objects((means, failure)), strict=True)
        metrics = over_ranks(by_rank, curves.names(list(self.train.rewards)))
        if not math.isfinite(metrics[curves.ENTROPY]):  # with no signal in its answers, no loss would show it
            raise Diverged(
                f"the model's probabilities became {metrics[curves.ENTROPY]} at step {self.trial.state.step}"
            )
        for error in filter(None, failures):
            raise error
        return metrics

    # Learning

    def _learn_from(self, groups: list[Group], divisor: int, means: Means) -> torch.Tensor:
        """Adds these groups' gradients, and returns this rank's part of the loss."""
        for group in groups:
            means.add(curves.ENTROPY, group.entropies)
            means.add(curves.ANSWER_LENGTH, group.lengths)
            means.add(curves.CUT_OFF, map(self.rollouts.is_cut, group.answers))
        if not (self.train.beta or self.trial.settings.trains_base):
            means.add(curves.KL, self._kl_of_one_group(groups))
        self._enter_training_mode()
        self._seed()
        losses = [torch.zeros((), device=self.trial.ranks.device)]
        divergences = []
        for samples in self._micro_batches(groups, means):
            loss, kl = self._backward_pass(samples, scale=self.trial.ranks.size / divisor)  # gradients are averaged
            losses.append(loss)
            divergences.append(kl)
            self.rollouts.alive()
        if self.train.beta and divergences:
            means.add(curves.KL, torch.cat(divergences).tolist())
        return torch.stack(losses).sum()

    def _micro_batches(self, groups: list[Group], means: Means) -> Iterator[list[_Sample]]:
        """Yields each as soon as its own rewards are there. A group stays whole if it fits, to share its prompt."""
        size = self.size.micro_batch_size
        held: list[_Sample] = []
        for group in groups:
            samples = self._samples_of(group, means)
            if len(held) + len(samples) > size:
                yield from self._divided(held)
                held = []
            held += samples
        yield from self._divided(held)

    def _samples_of(self, group: Group, means: Means) -> list[_Sample]:
        """Returns those answers that add anything to the gradient. Under a `beta`, all do."""
        rewards = self.rollouts.rewards_of(group)
        means.add(curves.REWARD, rewards.sums)
        means.add(curves.NO_SIGNAL, [not rewards.has_signal])
        for name, scores in rewards.by_name.items():
            means.add(curves.of_reward(name), scores)
        samples = map(_Sample, group.sequences(), rewards.advantages)
        return [sample for sample in samples if sample.advantage or self.train.beta]

    def _divided(self, samples: list[_Sample]) -> list[list[_Sample]]:
        return [[samples[index] for index in part] for part in self._dealt([sample.tokens for sample in samples])]

    def _dealt(self, sequences: list[Tokens]) -> list[np.ndarray]:
        lengths = np.array([len(tokens.ids) for tokens in sequences], int)
        border = self.trial.worker.collator.rotary_border
        return deal(np.arange(len(sequences)), lengths, 0, 1, self.size.micro_batch_size, border)

    def _batch_of(self, sequences: list[Tokens]) -> Batch:
        return replace(self._collator()(sequences), temperature=self.train.temperature)

    def _backward_pass(self, samples: list[_Sample], scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the micro-batch's loss, and under a `beta`, the divergence at each of its tokens."""
        batch = self._batch_of([sample.tokens for sample in samples])
        advantages = to_device(np.array([sample.advantage for sample in samples], np.float32), batch.targets.device)
        untuned = self._untuned_log_probabilities(batch) if self.train.beta else None
        with self.engine.accumulating(is_last=False):
            log_probabilities = self._log_probabilities(batch)
            kl = torch.zeros_like(log_probabilities)
            if untuned is not None:
                kl = kl_estimates(log_probabilities, untuned)
            loss = self.loss.token_losses(log_probabilities, advantages[batch.owners], kl).sum() * scale
            self.engine.backward(loss)
        self.micro_batches_run += 1
        self.raw_tokens += batch.raw_tokens
        return loss.detach(), kl.detach()

    def _end_backward_passes(self) -> None:
        """Runs a pass with no loss where the optimiser needs one: for DDP's exchange, or to have gradients at all."""
        if self.engine.steps_without_a_pass:
            return
        with self.engine.accumulating(is_last=True):
            self.engine.backward(self._log_probabilities(self._batch_of([])).sum())

    def _log_probabilities(self, batch: Batch) -> torch.Tensor:
        return -sft.losses(self.engine.wrapped, self.engine.model.get_output_embeddings(), batch)

    @torch.no_grad()
    def _untuned_log_probabilities(self, batch: Batch) -> torch.Tensor:
        with adapters_off(self.engine.model):
            return self._log_probabilities(batch)

    def _kl_of_one_group(self, groups: list[Group]) -> list[float]:
        """Returns the divergence at the tokens of one group. Without a `beta` it is only shown, and worth no more."""
        if not groups:
            return []
        group = min(groups, key=lambda group: group.row)
        sequences = group.sequences()
        sampled = np.split(group.log_probabilities, np.cumsum(group.lengths)[:-1])
        divergences = []
        for part in self._dealt(sequences):
            untuned = self._untuned_log_probabilities(self._batch_of([sequences[index] for index in part]))
            tuned = torch.from_numpy(np.concatenate([sampled[index] for index in part]))
            divergences += kl_estimates(tuned, untuned.cpu()).tolist()
        return divergences

    # Memory

    def _longest_tokens(self) -> int:
        return int(self.split.prompt_lengths.max()) + self.max_new_tokens

    def _run_longest_micro_batch(self) -> None:
        """Runs answers of the greatest length that is allowed, since a trial may come to give those."""
        self._enter_training_mode()
        prompt = prompt_ids(self.split, int(self.split.prompt_lengths.argmax()))
        longest = self.rollouts.generator.blank_answer(self.engine.model, prompt)
        answers = [
            replace(longest, tokens=[token] * longest.most_tokens) for token in range(self.size.micro_batch_size)
        ]
        batch = self._batch_of(Group(0, answers).sequences())
        with self.engine.accumulating(is_last=False):
            loss = 0 * self._log_probabilities(batch).sum()
            self.engine.backward(loss)
        loss.item()  # waits for the device
