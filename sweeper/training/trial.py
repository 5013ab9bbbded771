"""What one trial owns: its adapter, optimiser, schedules and state. The base model and the data are its worker's."""

import functools
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from transformers import set_seed
from transformers.integrations.neftune import activate_neftune

from sweeper.client.channel import Channel
from sweeper.protocol.examples import Examples
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Evaluation, Request
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.training import compat, memory
from sweeper.training.batching.schedule import StepSchedule, deal
from sweeper.training.evaluation.batch_sizes import BatchSizes
from sweeper.training.evaluation.evaluator import Evaluator, Scores
from sweeper.training.failures import Diverged
from sweeper.training.generation import Generator
from sweeper.training.kernels import layers
from sweeper.training.modeling import adapters
from sweeper.training.modeling.recomputing import checkpoint_activations
from sweeper.training.objectives import loss_class
from sweeper.training.state import TrialState
from sweeper.training.strategies import engine_class
from sweeper.training.worker import Worker

EXPLODED_STEPS = 3  # in a row, after which a trial has diverged


class Trial:
    def __init__(self, worker: Worker, request: Request, channel: Channel, state: TrialState) -> None:
        self.worker = worker
        self.ranks = worker.ranks
        self.request = request
        self.folder: AttemptFolder = channel.folder
        self.state = state
        self.settings = TrialSettings.of(Spec.model_validate(request.spec), request.params, request.seed)
        train = self.settings.train
        self.schedule = StepSchedule(
            examples=len(worker.train_split),
            batch_size=train.batch_size,
            epochs=train.epochs,
            seed=self.settings.seed,
            max_steps=train.max_steps,
        )
        self.last_step = self.schedule.steps_to(request.complete_at)
        self.loss = loss_class(train)(train, worker.head, worker.reference.values)
        worker.keep_unpacked(request.unpacked)
        model = self._make_model()
        self.trainable_parameters = adapters.count_trainable(model)
        set_seed(self.settings.seed)
        self.engine = engine_class(self.settings)(model, self.settings, self.schedule.steps, self.ranks)
        self.sizes = BatchSizes(worker, self.settings, request.micro_batch_size)
        self.evaluator = self._make_evaluator(channel)

    def _make_model(self) -> Any:
        """Returns the worker's base model with this trial's adapters on it, or for full tuning, the base itself."""
        worker = self.worker
        settings = self.settings
        if self.state.frozen_modules is None:
            self.state.frozen_modules = adapters.frozen_modules(worker.base, settings)
        is_local = settings.model.name.startswith("/")
        model = adapters.make_trainable(
            worker.base,
            settings,
            token_ids=worker.trained_tokens,
            commit=None if is_local else worker.model_path.name,
            frozen=self.state.frozen_modules,
            whole_modules=worker.earlier_adapter.whole_modules if worker.earlier_adapter else [],
        )
        if settings.strategy.is_whole:
            layers.fuse_adapters(model)
        if self.request.activation_checkpointing:
            checkpoint_activations(worker.base, self.request.checkpointed_share)
        compat.ready_for_training(model, worker.tokenizer)
        if settings.train.neftune_noise_alpha:
            activate_neftune(model, settings.train.neftune_noise_alpha)
        return model

    def _make_evaluator(self, channel: Channel) -> Evaluator:
        worker = self.worker
        max_new_tokens = worker.eval_data.max_new_tokens(self.settings)
        generator = Generator(
            worker.collator,
            self.ranks,
            worker.decoder,
            max_new_tokens=max_new_tokens,
            batch_size=functools.partial(self.sizes.for_generation, max_new_tokens),
            in_lockstep=self.settings.strategy.shards_weights and self.ranks.size > 1,
            pulse=channel.pulse,
            abilities=worker.generation_abilities,
        )
        return Evaluator(
            self.settings,
            self.request,
            self.folder,
            worker.eval_data,
            generator,
            self.loss,
            batch_size_for=self.sizes.for_loss,
            autocast=self.engine.accelerator.autocast,
        )

    @property
    def progress(self) -> float:
        return self.schedule.progress(self.state.step)

    def is_at_last_step(self) -> bool:
        return self.state.step == self.last_step

    def is_evaluation_due(self) -> bool:
        return self.is_at_last_step() or self.schedule.crosses(self.state.step, self.settings.sweep.evaluate_at)

    def micro_batch_rows(self, step_rows: np.ndarray) -> list[np.ndarray]:
        """Returns the rows of each micro-batch that this rank runs in a step."""
        return deal(
            step_rows,
            self.worker.train_split.lengths,
            rank=self.ranks.rank,
            world_size=self.ranks.size,
            micro_batch_size=self.request.micro_batch_size,
            border=self.worker.collator.rotary_border,
        )

    def check_divergence(self, loss: float, step: int) -> None:
        """Raises `Diverged` if that step's loss is not finite, or has stayed far above the first step's."""
        state = self.state
        if not math.isfinite(loss):
            raise Diverged(f"the training loss became {loss} at step {step}")
        if state.first_loss is None:
            state.first_loss = loss
        if loss > self.loss.explosion_limit(state.first_loss, self.worker.vocabulary_size):
            state.exploded_steps += 1
        else:
            state.exploded_steps = 0
        if state.exploded_steps >= EXPLODED_STEPS:
            raise Diverged(f"the training loss exploded from {state.first_loss:.3g} to {loss:.3g} at step {step}")

    def evaluate(self, saved_answers: Path | None) -> Evaluation:
        """Scores the present weights on the eval set. The file `saved_answers` spares generating again after a kill."""
        began = time.monotonic()
        metrics, examples = self.evaluator.evaluate(self.engine.model, self.engine.wrapped, saved_answers)
        self.engine.reshard()
        print(f"evaluation at {self.progress:.0%}: {metrics}", flush=True)
        return Evaluation(
            progress=self.progress,
            metrics=metrics,
            examples=self.schedule.seen(self.state.step),
            eval_tokens=int(self.worker.eval_data.split.targets.sum()),
            example_losses=examples.losses,
            seconds=time.monotonic() - began,
            details=examples.details(),
            peak_memory_bytes=int(max(peak for (peak,) in self.ranks.gather(memory.peak_bytes(self.ranks.device)))),
        )

    def evaluate_untuned(self) -> tuple[Scores, Examples]:
        """Scores the model before the first step."""
        result = self.evaluator.evaluate(self.engine.model, self.engine.wrapped, untuned=True)
        self.engine.reshard()
        return result

    def sample_answers(self) -> Examples:
        samples = self.evaluator.samples(self.engine.model)
        self.engine.reshard()
        return samples
