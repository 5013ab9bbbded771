"""One optimiser step, over as many micro-batches as it takes.

accelerate's own accumulation needs every step to be the same size, and its sharding repeats examples to even out the
ranks. So the micro-batches come from our schedule, and each is weighted by its share of the whole step's loss.
"""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import set_seed

from sweeper.training import memory
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.trial import Trial


@dataclass(frozen=True)
class Step:
    """What one step did on this rank."""

    loss: float  # the step's loss is the mean of this over the ranks
    learning_rate: float
    grad_norm: float | None
    seconds: float
    raw_tokens: int  # with padding


class Stepper:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.engine = trial.engine
        self.split = trial.worker.train_split
        self.size = memory.TrialSize(trial.request.micro_batch_size, trial.trainable_parameters)
        self.steps_taken = 0
        self.micro_batches_run = 0
        self.raw_tokens = 0

    def step(self, micro_batches: list[np.ndarray]) -> Step:
        trial = self.trial
        # `train` walks every module, which a fast GPU would wait for. DeepSpeed's wrapper always says that it trains.
        if not self.engine.model.training:
            self.engine.wrapped.train()
        if self.steps_taken == 1:  # not before the first step: the optimiser's state exists only after it
            self._make_sure_that_all_steps_fit()
        began = time.monotonic()
        self._seed()
        step_rows = trial.schedule.rows(trial.state.step)
        losses = []
        raw_tokens = 0
        for rows in micro_batches:
            batch = trial.loss.batch(self._collator(), self.split, rows, training=True)
            raw_tokens += batch.raw_tokens
            losses.append(self._backward(batch, rows, step_rows, is_last=rows is micro_batches[-1]))
        learning_rate = self.engine.learning_rate
        grad_norm = self.engine.step()
        loss = torch.stack(losses).sum().item()
        trial.state.step += 1
        self.steps_taken += 1
        self.micro_batches_run += len(micro_batches)
        self.raw_tokens += raw_tokens
        return Step(loss, learning_rate, grad_norm, time.monotonic() - began, raw_tokens)

    def _seed(self) -> None:
        """Seeds by the step, so that dropout depends neither on evaluations nor on where a trial was resumed."""
        trial = self.trial
        seeds = np.random.SeedSequence([trial.schedule.seed, trial.state.step, trial.ranks.rank])
        set_seed(int(seeds.generate_state(1)[0]))

    def _collator(self) -> Collator:
        collator = self.trial.worker.collator
        if self.trial.settings.train.neftune_noise_alpha:  # the noise is scaled by a row's length
            return replace(collator, packing=False)
        return collator

    def _backward(self, batch: Batch, rows: np.ndarray, step_rows: np.ndarray, is_last: bool) -> torch.Tensor:
        with self.engine.accumulating(is_last):
            outputs = self.trial.loss.outputs(self.engine.wrapped, self.engine.model, batch)
            share = self.trial.loss.share(outputs, self.split, rows, step_rows)
            loss = share.float() * self.trial.ranks.size  # the ranks' gradients are averaged
            self.engine.backward(loss)
        return loss.detach()

    def _make_sure_that_all_steps_fit(self) -> None:
        """Under `micro_batch_size: auto`, runs out of memory now if any later step would."""
        known_sizes = self.trial.worker.sizes_that_fit
        if self.trial.settings.resources.micro_batch_size != "auto":
            return
        if any(self.size.is_within(known) for known in known_sizes):
            return
        if not self._clearly_fits():
            self._run_longest_micro_batch()
        if not self.trial.request.activation_checkpointing:
            known_sizes.append(self.size)

    def _clearly_fits(self) -> bool:
        """Tells whether the peak stays low even if it grew with the square of a micro-batch's tokens."""
        trial = self.trial
        if trial.request.measure_peak:
            return False
        most_tokens = self.size.micro_batch_size * int(self.split.sizes.max())
        growth = max(1.0, most_tokens * self.micro_batches_run / self.raw_tokens)
        half_of_a_gpu = 5 * trial.worker.spare_bytes
        fits = memory.peak_bytes(trial.ranks.device) * growth**2 < half_of_a_gpu
        return bool(trial.ranks.least(fits))

    def _run_longest_micro_batch(self) -> None:
        """Needs all the memory that any step will, and adds nothing to the gradients."""
        rows = np.argsort(-self.split.lengths)[: self.size.micro_batch_size]
        collator = replace(self._collator(), sharing=False)  # they may begin alike where later examples do not
        batch = self.trial.loss.batch(collator, self.split, rows, training=True)
        with self.engine.accumulating(is_last=False):
            outputs = self.trial.loss.outputs(self.engine.wrapped, self.engine.model, batch)
            loss = (0 * outputs.sum()).float()
            self.engine.backward(loss)
        loss.item()  # waits for the device, so that the step's time does not include this
