"""One module for each training objective in `spec/objectives.py`. Training and evaluation share its loss."""

import importlib
from typing import Any, Protocol

import numpy as np
import torch

from sweeper.data.tokens import Split
from sweeper.spec.trial import TrialSettings
from sweeper.training.batching.collator import Batch


class Loss(Protocol):
    def losses(self, model: Any, head: Any, batch: Batch) -> torch.Tensor:
        """One for each of the batch's targets."""

    def count(self, split: Split, rows: np.ndarray | slice) -> int:
        """How many those examples have: what their summed loss is divided by."""


def loss_of(settings: TrialSettings) -> Loss:
    return importlib.import_module(settings.train.objective.module)
