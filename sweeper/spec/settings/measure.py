"""One entry of the `metrics` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from sweeper.spec.metrics import KINDS, METRICS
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


class Measure(Section):
    kind: Literal[KINDS] | None = None  # type: ignore[valid-type]
    """The built-in metric, if the name is your own: see [Metrics](metrics.md)."""
    extract: Annotated[Text, AfterValidator(_expression)] | None = None
    """A regular expression. Only its last match, or that match's group, is compared, in answer and reference."""
    scorer: Annotated[str, Field(pattern=r"^.+:\w+$"), either("file.py:function or module:function")] | None = None
    """Your own function, as `file.py:function` or `module:function`."""
    timeout: Duration = Field(default=600.0, examples=["10m"])
    """The time limit for one call of the scorer."""
    direction: Literal["minimize", "maximize"] | None = None
    """`minimize` or `maximize`. A scorer that ranks the trials needs one."""
    data: Annotated[Source, BeforeValidator(_not_a_fraction)] | None = None
    """For `loss`: a file, a glob, a folder or a Hub dataset."""

    @property
    def needs(self) -> str:
        """Returns what it is computed from. A scorer takes generated answers."""
        return METRICS[self.kind].needs if self.kind else "answers"

    def with_kind(self, name: str) -> Self:
        """Returns a copy whose `kind` defaults to the entry's name. A scorer has no kind."""
        if self.scorer:
            return self.with_value("kind", None)
        return self.with_value("kind", self.kind or name)

    def scorer_from(self, folder: Path) -> str | None:
        """Returns the scorer, with a file's path taken from `folder`."""
        file, _, function = (self.scorer or "").rpartition(":")
        if not file.endswith(".py"):
            return self.scorer
        return f"{folder / Path(file).expanduser()}:{function}"
