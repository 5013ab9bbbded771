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
        """Returns the settings of the trial with these searched values. `seed` defaults to the study's."""
        model, _ = spec.built_in()
        train = spec.train_with(params)
        return cls(
            model=model,
            train=train,
            sweep=spec.sweep,
            resources=spec.resources,
            objective=spec.objective,
            strategy=spec.resources.parallelism,
            seed=spec.seed if seed is None else seed,
            study_seed=spec.seed,
            trains_base=train.method == "full",
            measures=spec.measures,
        )

    def for_inference(self, **model: Any) -> "TrialSettings":
        """Returns settings that load the model as a user would: over all GPUs, in the study's dtype.

        `model` changes settings of that section.
        """
        changed = self.model.model_copy(update=model)
        return replace(self, model=changed, strategy=STRATEGIES["layers"], trains_base=False)

    @property
    def task(self) -> TrainingObjective:
        return self.train.task

    @property
    def trained_dtype(self) -> str:
        """Returns the dtype of the trained weights. It is fp32, since small updates vanish in 16 bits."""
        if self.strategy.zero_stage:  # DeepSpeed keeps its own 32-bit copy, and wants one type throughout
            return self.model.dtype
        return "fp32"

    @property
    def base_dtype(self) -> str:
        """Returns the dtype in which the base model is loaded."""
        return self.trained_dtype if self.trains_base else self.model.dtype
