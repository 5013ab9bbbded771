"""The spec that a config is being converted into, with all that was assumed or lost on the way."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper.importers.config import Config
from sweeper.importers.local_data import LocalData, Source
from sweeper.spec.inputs.held_out import auto_size


@dataclass(frozen=True)
class GivenData:
    """What --data and --columns put in place of the config's data."""

    source: Source
    columns: dict[str, str]  # by role


@dataclass
class Draft:
    # What the config itself does not say:
    gpus: int  # how many it ran on
    requested_objective: str | None  # the value of --objective
    given_data: GivenData | None
    folder: Path  # where the spec will be
    data: LocalData

    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name
    remarks: dict[str, str | None] = field(default_factory=dict)  # the comment beside each setting
    assumed: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    to_do: list[str] = field(default_factory=list)  # what the user's script must do
    files: dict[str, str] = field(default_factory=dict)  # to be written beside the spec, by name
    examples: int | None = None  # how many are trained on, if the data was tokenised

    def set(self, name: str, value: Any, remark: str | None = None) -> None:
        """Sets a setting by its dotted name. An empty value leaves sweeper's default."""
        if value not in (None, "", [], {}):
            self.settings[name] = value
            self.remarks[name] = remark

    def set_if_on(self, name: str, is_on: bool) -> None:
        """Turns on a switch that is off by default. One that stays off is not written."""
        if is_on:
            self.set(name, True)

    def assume(self, sentence: str) -> None:
        self.assumed.append(sentence)

    def lose(self, config: Config, name: str, why: str) -> None:
        """Notes that a key of the config is not carried over."""
        self.lost.append(f"{config.label(name)}: {why}")

    def lose_unread(
        self, config: Config, harmless: str | None = None, neutral: Mapping[str, Any] | None = None
    ) -> None:
        """Notes each key that nobody read as lost. It gives only the name, since an unknown key may hold a secret."""
        for name in config.unread(harmless, neutral or {}):
            self.lose(config, name, "sweeper has no such setting.")

    def nested(self) -> dict[str, Any]:
        """Returns the settings in the shape of a spec."""
        values: dict[str, Any] = {}
        for name, value in self.settings.items():
            section, _, setting = name.partition(".")
            if setting:
                values.setdefault(section, {})[setting] = value
            else:
                values[name] = value
        return values

    @property
    def objective(self) -> str:
        return str(self.settings["train.objective"])

    @property
    def batch_size(self) -> int:
        return int(self.settings["train.batch_size"])

    def example_lengths(self) -> Sequence[int]:
        """Returns each training example's number of tokens, under the settings so far."""
        return self.data.example_lengths(self.nested())

    def row_count(self) -> int | None:
        """Returns how many rows `data.train` has, or None if any of its sources is not on this machine."""
        counts = [self.data.row_count(source) for source in self.settings["data.train"]]
        if None in counts:
            return None
        return sum(filter(None, counts))

    def steps(self) -> int | None:
        """Returns the first trial's optimiser steps, or None if the data cannot be counted."""
        if "train.max_steps" in self.settings:
            return int(self.settings["train.max_steps"])
        return self.steps_in(self.settings["train.epochs"])

    def steps_in(self, epochs: float) -> int | None:
        """Returns the optimiser steps in so many epochs, or None if the data cannot be counted."""
        examples = self.examples or self._training_rows()
        if not examples:
            return None
        seen = max(1, round(examples * epochs))
        whole_epochs, rest = divmod(seen, examples)
        return whole_epochs * math.ceil(examples / self.batch_size) + math.ceil(rest / self.batch_size)

    def _training_rows(self) -> int | None:
        rows = self.row_count()
        if not rows:
            return None
        held_out = self.settings["data.eval"]
        if held_out == "auto":
            eval_rows = round(auto_size("eval", rows))
        elif isinstance(held_out, float):
            eval_rows = round(rows * held_out)
        else:
            eval_rows = 0
        test_rows = round(auto_size("test", rows))
        return max(1, rows - eval_rows - test_rows)
