"""One optimiser step, over as many micro-batches as it takes. It only queues work, and never waits for the device.

accelerate's own accumulation needs every step to be the same size, and its sharding repeats examples to even out the
ranks. So the micro-batches come from our schedule, and each is weighted by its share of the whole step's loss.
"""

import functools
import time
from dataclasses import dataclass, field, replace
from typing import Any, SupportsFloat

import numpy as np
import torch
from transformers import set_seed

from sweeper.training import memory
from sweeper.training.batching.collator import Batch, Collator
from sweeper.training.compiling import worth
from sweeper.training.trial import Trial


@dataclass(frozen=True)
class Step:
    """What one step did on this rank. To read its loss or its norm waits for the device."""

    number: int  # from 1
    loss: torch.Tensor  # the step's loss is the mean of this over the ranks
    grad_norm: SupportsFloat | None
    learning_rate: float
    seconds: float  # on the host
    tokens: int  # on all ranks
    raw_tokens: int  # with padding
    metrics: dict[str, float] = field(default_factory=dict)  # what else its objective reports, over all ranks


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    rows: np.ndarray
    step_rows: np.ndarray  # those of the whole step, on all ranks


class Stepper:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.engine = trial.engine
        self.split = trial.worker.train_split
        self.size = memory.TrialSize(trial.request.micro_batch_size, trial.trainable_parameters)
        self.upcoming: list[MicroBatch] = []  # those of the next step, once they are built
        self.last_missed: MicroBatch | None = None  # the one before, if no compiled code fitted it
        self.steps_taken = 0
        self.micro_batches_run = 0
        self.raw_tokens = 0
        self.proof_seconds = 0.0  # of the step that is under way
        self.compiled_layers = trial.worker.compiled_layers
        self.compiled_layers.has_run = False
        if trial.settings.resources.compile is True or self.compiled_layers.is_on:
            self._start_compiling()

    def step(self) -> Step:
        trial = self.trial
        self._enter_training_mode()
        began = time.monotonic()
        self.proof_seconds = 0.0
        micro_batches = self.upcoming or self._build_next_step()
        self._seed()
        losses = [self._backward(micro_batch, micro_batch is micro_batches[-1]) for micro_batch in micro_batches]
        learning_rate = self.engine.learning_rate
        grad_norm = self.engine.step()
        trial.state.step += 1
        self.upcoming = self._build_next_step()  # while the device works on this one
        raw_tokens = sum(micro_batch.batch.raw_tokens for micro_batch in micro_batches)
        self.steps_taken += 1
        self.micro_batches_run += len(micro_batches)
        self.raw_tokens += raw_tokens
        seconds = time.monotonic() - began - self.proof_seconds
        tokens = int(self.split.sizes[micro_batches[0].step_rows].sum())
        return Step(trial.state.step, torch.stack(losses).sum(), grad_norm, learning_rate, seconds, tokens, raw_tokens)

    def close(self) -> None:
        """Ends what it has started for the trial."""

    def _enter_training_mode(self) -> None:
        # `train` walks every module, which a fast GPU would wait for. DeepSpeed's wrapper always says that it trains.
        if not self.engine.model.training:
            self.engine.wrapped.train()

    def _seed(self) -> None:
        """Seeds by the step, so that dropout depends neither on evaluations nor on where a trial was resumed."""
        trial = self.trial
        seeds = np.random.SeedSequence([trial.schedule.seed, trial.state.step, trial.ranks.rank])
        set_seed(int(seeds.generate_state(1)[0]))

    def _build_next_step(self) -> list[MicroBatch]:
        trial = self.trial
        if trial.is_at_last_step():
            return []
        step_rows = trial.schedule.rows(trial.state.step)
        collator = self._collator()
        return [
            MicroBatch(trial.loss.batch(collator, self.split, rows, training=True), rows, step_rows)
            for rows in trial.micro_batch_rows(step_rows)
        ]

    def _collator(self) -> Collator:
        collator = self.trial.worker.collator
        if self.trial.settings.train.neftune_noise_alpha:  # the noise is scaled by a row's length
            return replace(collator, packing=False)
        if self.compiled_layers.is_on and collator.packing and collator.attention == "sdpa":
            return replace(collator, packing=True)  # padded batches would need code of their own
        return collator

    def _backward(self, micro_batch: MicroBatch, is_last: bool) -> torch.Tensor:
        example = self.last_missed or micro_batch
        if self.compiled_layers.wants_proof and len(example.rows):  # a filler has no loss to compare
            self._prove_compiled_layers(example)
        with self.engine.accumulating(is_last), self.compiled_layers.running():
            loss = self._loss(self.engine.wrapped, micro_batch)
            self.engine.backward(loss)
        self.last_missed = micro_batch if self.compiled_layers.has_missed else None
        return loss.detach()

    def _loss(self, wrapped: Any, micro_batch: MicroBatch) -> torch.Tensor:
        outputs = self.trial.loss.outputs(wrapped, self.engine.model, micro_batch.batch)
        share = self.trial.loss.share(outputs, self.split, micro_batch.rows, micro_batch.step_rows)
        return share.float() * self.trial.ranks.size  # the ranks' gradients are averaged

    # Compiled layers

    def compile_if_it_repays(self, step_seconds: float) -> None:
        """Under `compile: auto`, turns them on once the steps' time shows that. The first step's is mostly warm-up."""
        trial = self.trial
        is_open = trial.settings.resources.compile == "auto" and not worth.obstacle(trial.settings, trial.request)
        if not is_open or self.compiled_layers.is_on or self.steps_taken < 2:
            return
        steps = trial.last_step
        if worth.repays(trial.request, step_seconds=step_seconds, steps=steps, steps_done=trial.state.step):
            self._start_compiling()

    def _start_compiling(self) -> None:
        if self.compiled_layers.refusal:
            return
        if obstacle := worth.obstacle(self.trial.settings, self.trial.request):
            self.compiled_layers.refuse(obstacle)
            return
        self.trial.folder.compiling.touch()  # a crash from here on is tried again without them
        self.compiled_layers.turn_on()
        self.upcoming = []

    def _prove_compiled_layers(self, micro_batch: MicroBatch) -> None:
        """Runs the model without its wrapper and with no collective, so each rank proves whenever it must."""
        began = time.monotonic()
        loss = functools.partial(self._loss, self.engine.model, micro_batch)
        self.compiled_layers.prove(self.engine, loss)
        self.proof_seconds += time.monotonic() - began

    # Memory

    def make_sure_that_all_steps_fit(self) -> None:
        """Under `micro_batch_size: auto`, runs out of memory now if any later step would.

        It acts after an attempt's first step, since the optimiser's state exists only then.
        """
        known_sizes = self.trial.worker.sizes_that_fit
        if self.steps_taken != 1 or self.trial.settings.resources.micro_batch_size != "auto":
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
        most_tokens = self.size.micro_batch_size * self._longest_tokens()
        growth = max(1.0, most_tokens * max(self.micro_batches_run, 1) / max(self.raw_tokens, 1))
        half_of_a_gpu = 5 * trial.worker.spare_bytes
        fits = memory.peak_bytes(trial.ranks.device) * growth**2 < half_of_a_gpu
        return bool(trial.ranks.least(fits))

    def _longest_tokens(self) -> int:
        return int(self.split.sizes.max())

    def _run_longest_micro_batch(self) -> None:
        """Needs all the memory that any step will, and adds nothing to the gradients."""
        self._enter_training_mode()
        rows = np.argsort(-self.split.lengths)[: self.size.micro_batch_size]
        collator = replace(self._collator(), sharing=False)  # they may begin alike where later examples do not
        batch = self.trial.loss.batch(collator, self.split, rows, training=True)
        with self.engine.accumulating(is_last=False):
            outputs = self.trial.loss.outputs(self.engine.wrapped, self.engine.model, batch)
            loss = (0 * outputs.sum()).float()
            self.engine.backward(loss)
        loss.item()  # waits for the device, so that the next step's time does not include this
