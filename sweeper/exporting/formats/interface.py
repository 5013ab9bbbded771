"""What every export format is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sweeper.errors import InputError
from sweeper.exporting.choice import Choice
from sweeper.exporting.usage import Usage
from sweeper.models.model_files import ModelFiles
from sweeper.spec.loading import Overrides


@dataclass(frozen=True, kw_only=True)
class Request:
    """Says which trial to write, and where."""

    choice: Choice
    folder: Path  # an empty one, whose files are moved into place afterwards
    name: str  # what the card's code calls the folder
    base: ModelFiles | None  # None if the base model is out of reach, or has changed
    overrides: Overrides

    def require_base(self) -> ModelFiles:
        """Returns the base model's files, for a format that cannot do without them."""
        if self.base is None:
            model, _ = self.choice.variant.spec.built_in()
            raise InputError(
                f"An export is built from its base model's files, and {model.name} is out of reach or has changed "
                "since the study began.\n  Put it back as it was, or name its new place: --set model.name=FOLDER\n"
                f"  The trial's own weights are in {self.choice.weights}."
            )
        return self.base


@dataclass(frozen=True, kw_only=True)
class Merged:
    """Says how an adapter was merged, and what the merged model scored."""

    scores: dict[str, float]
    base: str  # original or dequantised
    dtype: str
    widened_because: str | None  # why `dtype` is not the study's
    answers: list[str]


@dataclass(frozen=True, kw_only=True)
class Exported:
    """Describes the model that a format wrote, for its card."""

    description: str  # the words before the base model's name, such as "A LoRA adapter for"
    library: str  # the Hub's name for the library that loads it
    usage: Usage
    merged: Merged | None = None


# A format writes all of the model's files into the request's folder. The card and the recipe are then added to them.
Format = Callable[[Request], Exported]
