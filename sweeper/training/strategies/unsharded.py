"""`ddp` and `layers`: each rank has the whole model and optimiser, so a checkpoint loads on any number of ranks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel

from sweeper.training.modeling import saving
from sweeper.training.strategies.engine import Engine

_OPTIMIZER_FILE = "optimizer.pt"


class UnshardedEngine(Engine):
    def accelerator_options(self) -> dict[str, Any]:
        ddp = DistributedDataParallelKwargs(find_unused_parameters=False, broadcast_buffers=False)
        return {"kwargs_handlers": [ddp]}

    def is_wrapped_as_asked(self) -> bool:
        return self.ranks.size == 1 or isinstance(self.wrapped, DistributedDataParallel)

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """Exchanges gradients only once a step. A sharded model cannot do that: it would hold whole gradients."""
        with super().accumulating(is_last), contextlib.ExitStack() as stack:
            if isinstance(self.wrapped, DistributedDataParallel) and not is_last:
                stack.enter_context(self.wrapped.no_sync())
            yield

    def save_weights(self, folder: Path) -> None:
        if not self.ranks.is_first:
            return
        tensors = None
        if getattr(self.model, "is_quantized", False):  # PEFT would serialise each quantised layer, to leave it out
            parameters = self.model.named_parameters(remove_duplicate=False)
            tensors = {name: parameter.detach() for name, parameter in parameters if parameter.is_floating_point()}
        self.model.save_pretrained(folder, state_dict=tensors)

    def save_model_and_optimizer(self, folder: Path) -> None:
        self.save_weights(folder)
        if self.ranks.is_first:
            torch.save(self.optimizer_state(), folder / _OPTIMIZER_FILE)

    def optimizer_state(self) -> dict[str, Any]:
        """Returns it with an entry for each of the model's parameters, as a checkpoint has it."""
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def load_model_and_optimizer(self, folder: Path, gathered: bool) -> None:
        if self.settings.trains_base:
            saving.load_whole_model(self.model, folder)
        else:
            saving.load_adapter(self.model, folder)
        # Several ranks' copies together might not fit in host memory.
        device = self.ranks.device if self.ranks.size > 1 else "cpu"
        self.load_optimizer_state(torch.load(folder / _OPTIMIZER_FILE, map_location=device, weights_only=True))
