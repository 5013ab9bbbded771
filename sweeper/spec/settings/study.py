"""The whole spec: the top-level settings, and the sections."""

import re
import unicodedata
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from sweeper.spec.kinds import BUILT_IN, RESUMABLE_SCRIPT, SCRIPT, TrialKind
from sweeper.spec.metrics import LOSS_METRICS, PER_TOKEN, REPORTED_TOGETHER, Objective
from sweeper.spec.objectives import REWARD
from sweeper.spec.settings.data import Data
from sweeper.spec.settings.measure import Measure, RewardPart, RewardSum
from sweeper.spec.settings.model import Model
from sweeper.spec.settings.resources import Resources
from sweeper.spec.settings.sweep import Sweep
from sweeper.spec.settings.train import Train
from sweeper.spec.settings.wandb import Wandb
from sweeper.spec.space import Search, Space, extremes, space_size
from sweeper.spec.values import Section, Text, Whole
from sweeper.spec.variants import Variant, key_of, removed_variant, sets_apart, union, variants_of


def _study_name(name: str) -> str:
    # Combining marks and joiners, as in Hindi, count as letters, though `\w` does not match them.
    letters = "".join("a" if unicodedata.category(sign) in ("Mn", "Mc", "Cf") else sign for sign in name)
    if not re.fullmatch(r"\w[\w .,+=@()-]{0,119}", letters) or len(name.encode()) > 255:
        raise ValueError("names a folder, so it must be letters, digits, spaces and . _ - only")
    return name


def _argument_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("runs without a shell, so it must be a list such as [python, train.py]")
    return value


_BUILT_ONCE = ("variants", "space", "is_plain")  # the names of `Spec`'s cached properties


class Spec(Section):
    study: Annotated[str, AfterValidator(_study_name)] = Field(examples=["the file's stem"])
    """The study's name."""
    output_dir: Text = "sweeps"
    """A study lives in `<output_dir>/<study>/`."""
    storage: Text | None = Field(default=None, exclude=True, repr=False)  # never dumped: it may hold a password
    """The database, as any SQLAlchemy URL. Defaults to SQLite in `<output_dir>/sweeper.db`."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 42
    """The random seed of the split, the order of examples, the adapters and the sampler."""
    command: Annotated[list[str], Field(min_length=1), BeforeValidator(_argument_list)] | None = None
    """Your own script, in place of `model`, `data` and `train`. `{name}` stands for a searched value,
    `{trial}` for the trial's number and `{trial_dir}` for its folder."""
    resumable: bool = False
    """The script resumes from what it saved in `sweeper.checkpoint_dir()`, so it can be parked and paused."""
    model: Model | None = None
    data: Data | None = None
    train: Train = Train()
    search: Search = Field(default={})
    """The search space: for each hyperparameter, a list of choices or `{low, high}` with `log` or `step`. A name is a
    `train` setting, a dotted one of `model` or `data`, or your own for [a `one_of`](variants.md). Without `search`,
    the study is one trial."""
    metrics: dict[str, Measure] = Field(default={})
    """More metrics to compute at every evaluation, by name, such as `{chrf: {}}`."""
    sweep: Sweep = Sweep()
    resources: Resources = Resources()
    wandb: Wandb = Wandb()

    @property
    def folder(self) -> Path:
        return Path(self.output_dir) / self.study

    @property
    def objective(self) -> Objective:
        return Objective(self.sweep.metric, self.sweep.direction)

    @property
    def objectives(self) -> list[Objective]:
        """Returns every objective, starting with the one that names the winner."""
        others = [Objective(metric, direction) for metric, direction in self.sweep.other_metrics.items()]
        return [self.objective, *others]

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        """Returns the study's variants, of which there is at least one."""
        return variants_of(self)

    @cached_property
    def is_plain(self) -> bool:
        """Tells whether the search sets no variants apart, so that the study's one variant is the study itself."""
        return not any(sets_apart(self, name) for name in self.search)

    @cached_property
    def space(self) -> Space:
        """Returns each searched name with all that any variant may draw for it."""
        return union(self.variants)

    @property
    def points(self) -> float:
        """Returns how many different trials there can be, which is infinite with a continuous range."""
        return sum(space_size(variant.space) for variant in self.variants)

    @property
    def largest_group_size(self) -> int:
        """Returns the most answers that any trial of `grpo` samples for a prompt."""
        if "group_size" in self.space:
            return int(extremes(self.space)[-1]["group_size"])
        return self.train.group_size

    def variant_key(self, params: Mapping[str, Any]) -> str:
        """Returns the key of the variant that a trial with these values belongs to."""
        return key_of({name: value for name, value in params.items() if sets_apart(self, name)})

    def variant(self, key: str) -> Variant:
        """Returns the variant with that key, also if it has been removed from the search since its trials ran."""
        for variant in self.variants:
            if variant.key == key:
                return variant
        return removed_variant(self, key)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Returns a copy that builds its own variants. pydantic's would keep those of the original."""
        changed = super().model_copy(update=update, deep=deep)
        for name in _BUILT_ONCE:
            vars(changed).pop(name, None)
        return changed

    @property
    def measures(self) -> dict[str, Measure]:
        """Returns all that is computed beside the eval set's loss, each with its `kind`, its function or its parts."""
        if not self.kind.knows_training:
            return {}
        measures = dict.fromkeys(self.train.task.metrics, Measure()) | self.metrics
        for metric in (self.sweep.metric, *self.sweep.other_metrics, *self.sweep.limits):
            if metric in measures or metric in LOSS_METRICS:
                continue
            names = REPORTED_TOGETHER if metric in REPORTED_TOGETHER else (metric,)
            measures = dict.fromkeys(names, Measure()) | measures
        measures = {name: self._with_direction(name, measure.with_kind(name)) for name, measure in measures.items()}
        if self.train.task.learns_from_rewards:
            return self._with_reward_sum(measures)
        return measures

    def _with_direction(self, name: str, measure: Measure) -> Measure:
        """Gives a user's function the sweep's direction for it, which decides which of a row's right answers counts."""
        for objective in self.objectives:
            if measure.function and objective.metric == name and objective.direction != "auto":
                return measure.with_value("direction", objective.direction)
        return measure

    def _with_reward_sum(self, measures: dict[str, Measure]) -> dict[str, Measure]:
        """Returns the measures with each reward among them, and last of all the rewards' sum."""
        measures = {name: measure for name, measure in measures.items() if name != REWARD}
        parts = {}
        for name, weight in self.train.rewards.items():
            parts[name] = RewardPart(measures.setdefault(name, Measure().with_kind(name)), weight)
        if parts:
            measures[REWARD] = RewardSum(summed=parts)
        return measures

    def measures_of(self, needs: str) -> dict[str, Measure]:
        """Returns the measures that are computed from `needs`, such as `answers`."""
        return {name: measure for name, measure in self.measures.items() if measure.needs == needs}

    def is_per_token(self, metric: str) -> bool:
        """Tells whether the metric's scale depends on the tokenizer."""
        if metric in self.measures:
            return self.measures[metric].kind in PER_TOKEN
        return metric in PER_TOKEN

    @property
    def most_answers(self) -> int:
        """Returns how many eval examples a model answers at most."""
        generation = self.sweep.generation
        task = self.train.task
        if self.measures_of("answers") or task.rows == "labels":  # a prediction costs nothing more
            return generation.max_examples
        if self.kind.knows_training and not task.has_head:
            return generation.samples
        return 0

    @property
    def kind(self) -> TrialKind:
        if self.command is None:
            return BUILT_IN
        if self.resumable:
            return RESUMABLE_SCRIPT
        return SCRIPT

    @property
    def most_trials(self) -> float:
        """Returns how many trials the study may start, which is infinite where the budget alone decides."""
        if self.sweep.budget is not None and "trials" not in self.sweep.model_fields_set:
            return self.points
        return min(self.sweep.trials, self.points)

    def with_settings(self, changes: Mapping[str, Any]) -> "Spec":
        """Returns the spec with other values, by dotted name. For one trial's values, see `TrialSettings`."""
        spec = self
        for name, value in changes.items():
            spec = spec.with_value(name, value)
        return spec

    def train_with(self, params: Mapping[str, Any]) -> Train:
        """Returns one trial's hyperparameters: the fixed ones, with its searched values."""
        searched = {name: value for name, value in params.items() if name in Train.model_fields}
        return Train.model_validate(self.train.model_dump() | searched)

    def built_in(self) -> tuple[Model, Data]:
        """Returns the sections that every spec without a `command` has."""
        assert self.model is not None and self.data is not None
        return self.model, self.data
