"""One entry of the `metrics` section."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field

from sweeper.spec.metrics import KINDS, METRICS, direction_of
from sweeper.spec.settings.data import Source
from sweeper.spec.values import Duration, Section, Text, either


def _expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


def _not_a_fraction(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError("must be a file, a folder or a Hub dataset")
    return value


_Function = Annotated[str, Field(pattern=r"^.+:\w+$"), either("file.py:function or module:function")]


class Measure(Section):
    kind: Literal[KINDS] | None = None  # type: ignore[valid-type]
    """The built-in metric, if the name is your own: see [Metrics](metrics.md)."""
    extract: Annotated[Text, AfterValidator(_expression)] | None = None
    """A regular expression. Only its last match, or that match's group, is compared, in answer and reference."""
    scorer: _Function | None = None
    """Your own function, as `file.py:function` or `module:function`."""
    reward: _Function | None = None
    """For `grpo`, a [TRL reward function](rewards.md#trls-reward-functions), written as a `scorer` is. Higher is
    better."""
    timeout: Duration = Field(default=600.0, examples=["10m"])
    """The time limit for one call of the scorer or the reward function."""
    direction: Literal["minimize", "maximize"] | None = None
    """`minimize` or `maximize`. A scorer that ranks the trials needs one."""
    data: Annotated[Source, BeforeValidator(_not_a_fraction)] | None = None
    """For `loss`: a file, a glob, a folder or a Hub dataset."""

    @property
    def needs(self) -> str:
        """Returns what it is computed from. A scorer takes generated answers."""
        return METRICS[self.kind].needs if self.kind else "answers"

    @property
    def function(self) -> str | None:
        """Returns the user's own function, of either sort."""
        return self.scorer or self.reward

    @property
    def parts(self) -> Mapping[str, "RewardPart"]:
        """Returns the metrics that it is the weighted sum of, if it is one."""
        return {}

    @property
    def known_direction(self) -> str | None:
        """Returns which way is better. A scorer's is known only if it is written."""
        if self.direction:
            return self.direction
        if self.kind:
            return direction_of(self.kind)
        return None if self.scorer else "maximize"

    def with_kind(self, name: str) -> Self:
        """Returns a copy whose `kind` defaults to the entry's name. Only a built-in metric has one."""
        if self.function or self.parts:
            return self.with_value("kind", None)
        return self.with_value("kind", self.kind or name)

    def function_from(self, folder: Path) -> dict[str, str]:
        """Returns the setting that names the user's function, if any does, with a file's path taken from `folder`."""
        if not self.function:
            return {}
        setting = "scorer" if self.scorer else "reward"
        file, _, function = self.function.rpartition(":")
        if not file.endswith(".py"):
            return {setting: self.function}
        return {setting: f"{folder / Path(file).expanduser()}:{function}"}


class RewardPart(NamedTuple):
    measure: Measure
    weight: float


class RewardSum(Measure):
    """The metric `reward`. Nobody writes it: it is made from `train.rewards`."""

    summed: dict[str, RewardPart]

    @property
    def parts(self) -> Mapping[str, RewardPart]:
        return self.summed
