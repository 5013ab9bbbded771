"""One module for each training objective in `spec/objectives.py`. Training and evaluation share its `Loss`."""

import abc
import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sweeper.data.summary import HeadFacts
from sweeper.data.tokens.token_files import Split
from sweeper.protocol.examples import Examples
from sweeper.spec.settings import Train
from sweeper.training.batching.collator import Batch, Collator


@dataclass
class Loss(abc.ABC):
    train: Train
    head: HeadFacts | None = None  # for a model that scores texts
    reference: Mapping[str, np.ndarray] = field(default_factory=dict)  # the untuned model's `outputs`, by split

    width = 1  # of `outputs`
    keeps_dropout = True  # the model's own. It would blur the comparison within a pair
    trains_on_reference = False

    @abc.abstractmethod
    def batch(self, collator: Collator, split: Split, rows: np.ndarray, training: bool) -> Batch: ...

    @abc.abstractmethod
    def outputs(self, wrapped: Any, model: Any, batch: Batch) -> torch.Tensor:
        """Returns a row of numbers for each example. `wrapped` is the model as its strategy runs it."""

    @abc.abstractmethod
    def share(self, outputs: torch.Tensor, split: Split, rows: np.ndarray, step: np.ndarray) -> torch.Tensor:
        """Returns what those `rows` add to the loss of the `step` that they are a part of."""

    @abc.abstractmethod
    def scored(self, outputs: np.ndarray, split: Split) -> Examples:
        """Returns each example's loss and scores, from the outputs for a whole split."""

    def explosion_limit(self, first_loss: float, vocabulary_size: int) -> float:
        """Returns the training loss above which a trial has exploded. A batch's is noisy, so it is above a guess's."""
        return max(2 * first_loss, math.log(vocabulary_size))


def loss_class(train: Train) -> type[Loss]:
    return importlib.import_module(f"{__name__}.{train.objective}").LOSS
