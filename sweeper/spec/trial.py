"""The settings of one trial, fixed and searched together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sweeper.spec.metrics import Objective
from sweeper.spec.objectives import TrainingObjective
from sweeper.spec.settings import Measure, Model, Resources, Spec, Sweep, Train
from sweeper.spec.strategies import STRATEGIES, Strategy


@dataclass(frozen=True)
class TrialSettings:
    model: Model
    train: Train
    sweep: Sweep
    resources: Resources
    objective: Objective
    strategy: Strategy
    seed: int  # for the order of examples, the adapters and dropout
    study_seed: int  # for what all trials must share
    trains_base: bool  # its own weights, not adapters
    measures: Mapping[str, Measure]

    @classmethod
    def of(cls, spec: Spec, params: Mapping[str, Any], seed: int | None = None) -> "TrialSettings":
        train, resources, own_seed = spec.train_with(params), spec.resources, spec.seed if seed is None else seed
        facts = spec.objective, resources.parallelism, own_seed, spec.seed, train.method == "full", spec.measures
        return cls(spec.built_in()[0], train, spec.sweep, resources, *facts)

    def for_inference(self, **model: Any) -> "TrialSettings":
        """As a user would load it: over all GPUs, in the study's dtype. `model` changes settings of that section."""
        return replace(
            self, model=self.model.model_copy(update=model), strategy=STRATEGIES["layers"], trains_base=False
        )

    @property
    def task(self) -> TrainingObjective:
        return self.train.task

    @property
    def trained_dtype(self) -> str:
        """Small updates vanish in 16 bits. DeepSpeed keeps its own 32-bit copy, and wants one type throughout."""
        return self.model.dtype if self.strategy.zero_stage else "fp32"

    @property
    def base_dtype(self) -> str:
        return self.trained_dtype if self.trains_base else self.model.dtype
