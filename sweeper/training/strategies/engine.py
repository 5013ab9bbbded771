"""A model and its optimiser, as accelerate runs them. What differs between strategies is in the subclasses."""

import abc
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from accelerate import Accelerator, PartialState

from sweeper.errors import RunError
from sweeper.spec.trial import TrialSettings
from sweeper.training.ranks import Ranks
from sweeper.training.strategies.optimizers import make_lr_schedule, make_optimizer

_MIXED_PRECISION = {"fp32": "no", "bf16": "bf16", "fp16": "fp16"}
_SCHEDULE_FILE = "scheduler.pt"
_SCALER_FILE = "scaler.pt"


class Engine(abc.ABC):
    """Every rank must make each call. Run `wrapped`, and look at `model`, which is inside it."""

    def __init__(self, model: Any, settings: TrialSettings, steps: int, ranks: Ranks) -> None:
        self.model = model
        self.settings = settings
        self.ranks = ranks
        # The device is chosen apart from the Accelerator, which turns DeepSpeed off when it is told to use the CPU.
        PartialState(cpu=ranks.device.type == "cpu")
        self.accelerator = Accelerator(
            mixed_precision=_MIXED_PRECISION[settings.model.dtype], **self.accelerator_options()
        )
        self.wrapped, self.optimizer = self.prepare()
        self.lr_schedule = make_lr_schedule(self.optimizer, settings.train, steps)
        self.wrapped.eval()  # a base model is loaded in that mode, and new adapters are not
        self._refuse_silent_fallback()

    def prepare(self) -> tuple[Any, Any]:
        """Returns the model as the strategy runs it, and its optimiser."""
        return self.accelerator.prepare(self.model, make_optimizer(self.model, self.settings.train))

    @abc.abstractmethod
    def accelerator_options(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def is_wrapped_as_asked(self) -> bool: ...

    @abc.abstractmethod
    def save_weights(self, folder: Path) -> None:
        """Writes the adapter or the whole model, as PEFT or transformers load it."""

    @abc.abstractmethod
    def save_model_and_optimizer(self, folder: Path) -> None: ...

    @abc.abstractmethod
    def load_model_and_optimizer(self, folder: Path, gathered: bool) -> None: ...

    def _refuse_silent_fallback(self) -> None:
        """The libraries fall back without a word: to unconnected copies, or from FSDP to DDP."""
        world_size = self.accelerator.num_processes
        if not self.is_wrapped_as_asked() or world_size != self.ranks.size:
            raise RunError(
                f"This trial should run {self.settings.strategy.name} on {self.ranks.size} ranks, "
                f"but got a {type(self.wrapped).__name__} on {world_size}."
            )

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """Surrounds one micro-batch's forward and backward pass."""
        self.accelerator.sync_gradients = is_last
        yield

    @property
    def steps_without_a_pass(self) -> bool:
        """Whether `step` works after any number of backward passes, none of which was told that it is the last."""
        return False

    def backward(self, loss: torch.Tensor) -> None:
        self.accelerator.backward(loss)

    @property
    def learning_rate(self) -> float:
        """The rate of the step that is under way."""
        return float(self.lr_schedule.get_last_lr()[0])

    def step(self) -> SupportsFloat | None:
        """Clips the gradients and updates the weights. Returns the gradients' norm from before the clipping, unread."""
        self.accelerator.sync_gradients = True  # or accelerate's optimiser would do nothing
        norm = self.clip_gradients(self.settings.train.max_grad_norm or math.inf)
        self.optimizer.step()
        # A step in which fp16 overflows is skipped. A fused optimiser does not say so, and its schedule moves on.
        if not self.accelerator.optimizer_step_was_skipped:
            self.lr_schedule.step()
        self.zero_gradients()
        return norm

    def clip_gradients(self, max_norm: float) -> SupportsFloat | None:
        return self.accelerator.clip_grad_norm_(self.wrapped.parameters(), max_norm)

    def zero_gradients(self) -> None:
        self.wrapped.zero_grad()

    def reshard(self) -> None:  # noqa: B027
        """Frees what a forward pass with no backward pass has gathered."""

    def save_checkpoint(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.save_model_and_optimizer(folder)
        if not self.ranks.is_first:
            return
        torch.save(self.lr_schedule.state_dict(), folder / _SCHEDULE_FILE)
        if self.accelerator.scaler is not None:
            torch.save(self.accelerator.scaler.state_dict(), folder / _SCALER_FILE)

    def load_checkpoint(self, folder: Path, gathered: bool = False) -> None:
        self.load_model_and_optimizer(folder, gathered)
        self.lr_schedule.load_state_dict(torch.load(folder / _SCHEDULE_FILE, weights_only=True))
        # A trial that began on the CPU has had no loss scaling.
        if self.accelerator.scaler is not None and (folder / _SCALER_FILE).exists():
            self.accelerator.scaler.load_state_dict(torch.load(folder / _SCALER_FILE, weights_only=True))
        self.wrapped.eval()
