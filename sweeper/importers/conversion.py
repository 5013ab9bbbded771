"""What is made of a config: sweeper's settings, with all that was assumed or lost on the way."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweeper.importers.config import Config
from sweeper.spec.held_out import auto_size

Source = str | dict[str, str]  # as `data.train` takes it


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns settings by dotted name in the shape of a spec."""
    values: dict[str, Any] = {}
    for name, value in settings.items():
        section, _, setting = name.rpartition(".")
        if section:
            values.setdefault(section, {})[setting] = value
        else:
            values[name] = value
    return values


@dataclass(frozen=True)
class Circumstances:
    """What a config does not say. The functions of a source give None for data that is not on this machine."""

    gpus: int
    objective: str | None
    columns_of: Callable[[Source], list[str] | None]
    rows_of: Callable[[Source], int | None]
    size_of: Callable[[str], int | None]  # a file's rows as a slice counts them, with the empty ones
    lengths_of: Callable[[Mapping[str, Any]], Sequence[int]]  # the training examples' tokens, under these settings


@dataclass
class Conversion:
    given: Circumstances
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name
    remarks: dict[str, str] = field(default_factory=dict)  # on those
    assumed: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    examples: int | None = None  # those that are trained on, if the data was tokenised

    def set(self, name: str, value: Any, remark: str = "") -> None:
        """An empty value leaves sweeper's default."""
        if value not in (None, "", [], {}):
            self.settings[name], self.remarks[name] = value, remark

    def lose(self, config: Config, name: str, why: str) -> None:
        self.lost.append(f"{config.label(name)}: {why}")

    def lose_the_rest(self, config: Config, harmless: str = "", defaults: Mapping[str, Any] | None = None) -> None:
        """By name alone: a key that we do not know may hold a secret."""
        for name in config.unasked(harmless, defaults or {}):
            self.lose(config, name, "sweeper has no such setting.")

    @property
    def objective(self) -> str:
        return str(self.settings["train.objective"])

    def rows(self) -> int | None:
        counts = [self.given.rows_of(source) for source in self.settings["data.train"]]
        return None if None in counts else sum(filter(None, counts))

    def steps(self) -> int | None:
        """Returns the first trial's optimiser steps, or None if the data cannot be counted."""
        if "train.max_steps" in self.settings:
            return int(self.settings["train.max_steps"])
        return self.steps_in(self.settings["train.epochs"])

    def steps_in(self, epochs: float) -> int | None:
        if not (examples := self.examples or self._training_rows()):
            return None
        whole_epochs, rest = divmod(max(1, round(examples * epochs)), examples)
        return whole_epochs * math.ceil(examples / self.batch_size) + math.ceil(rest / self.batch_size)

    def _training_rows(self) -> int | None:
        if not (rows := self.rows()):
            return None
        held_out = self.settings["data.eval"]
        eval_rows = auto_size("eval", rows) if held_out == "auto" else 0
        if isinstance(held_out, float):
            eval_rows = rows * held_out
        return max(1, rows - round(eval_rows) - round(auto_size("test", rows)))

    @property
    def batch_size(self) -> int:
        return int(self.settings["train.batch_size"])
