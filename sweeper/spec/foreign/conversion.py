"""What is made of a config: sweeper's settings, with all that was assumed or lost on the way."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sweeper.spec.foreign.config import Config
from sweeper.spec.held_out import auto_size

Source = str | dict[str, str]  # as `data.train` takes it


@dataclass(frozen=True)
class Circumstances:
    """What a config does not say. Both functions give None for data that is not on this machine."""

    gpus: int
    objective: str | None
    columns_of: Callable[[Source], list[str] | None]
    rows_of: Callable[[Source], int | None]


@dataclass
class Conversion:
    given: Circumstances
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name
    remarks: dict[str, str] = field(default_factory=dict)  # on those
    assumed: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)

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
        """The first trial's, if every row makes one example."""
        if "train.max_steps" in self.settings:
            return int(self.settings["train.max_steps"])
        if not (rows := self.rows()):
            return None
        held_out = self.settings["data.eval"]
        eval_rows = auto_size("eval", rows) if held_out == "auto" else 0
        if isinstance(held_out, float):
            eval_rows = rows * held_out
        rows -= round(eval_rows) + round(auto_size("test", rows))
        rows, batch = max(1, min(rows, self.settings.get("data.max_train_examples", rows))), self.batch_size
        epochs, rest = divmod(max(1, round(rows * self.settings["train.epochs"])), rows)
        return int(epochs * math.ceil(rows / batch) + math.ceil(rest / batch))

    @property
    def batch_size(self) -> int:
        return int(self.settings["train.batch_size"])
