"""What every export format is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from sweeper.driver.kinds import Setup
from sweeper.errors import InputError
from sweeper.exporting.choice import Choice
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.exporting.usage import Usage
from sweeper.models.model_files import ModelFiles
from sweeper.protocol.examples import Question, Scored
from sweeper.spec.loading import Overrides
from sweeper.spec.settings import Spec
from sweeper.wording import Say


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds what the user asked of an export."""

    merge: bool
    llama_cpp: LlamaCpp | None  # for a GGUF file,
    quantization: str  # of this type
    push_to_hub: str | None
    public: bool
    overrides: Overrides


@dataclass(frozen=True, kw_only=True)
class Request:
    """Says which trial to write, and where."""

    choice: Choice
    folder: Path  # an empty one, whose files are moved into place afterwards
    scratch: Path  # an empty one, which is removed afterwards
    name: str  # what the card's code calls the folder
    base: ModelFiles | None  # None if the base model is out of reach, or has changed
    options: Options
    set_up: Callable[[], Setup]  # finds devices and tokens, once, for a format that runs the model
    say: Say

    def require_base(self) -> ModelFiles:
        """Returns the base model's files, for a format that cannot do without them."""
        if self.base is None:
            error = missing_base(self.choice.variant.spec)
            raise InputError(f"{error}\n  The weights themselves are in {self.choice.weights}.")
        return self.base


def missing_base(spec: Spec) -> InputError:
    return InputError(
        f"An export is built from its base model's files, and {spec.built_in()[0].name} is out of reach or has changed "
        "since the study began.\n  Put it back as it was, or name its new place: --set model.name=FOLDER"
    )


@dataclass(frozen=True, kw_only=True)
class Merged:
    """Says how an adapter was merged, and what the merged model scored."""

    scored: Scored
    base: str  # original or dequantised
    dtype: str
    widened_because: str | None  # why `dtype` is not the study's


@dataclass(frozen=True, kw_only=True)
class Served:
    """Says how a GGUF file did in llama-server, beside the weights that it was made of, on the same examples."""

    file: str
    quantization: str
    split: str
    scored: Scored
    tuned: Scored
    untuned: dict[str, float]
    questions: list[Question]  # those that it answered
    same_answers: int  # as the tuned weights gave
    prompts: int  # how many were tokenised,
    same_prompts: int  # and how many of those as in training


@dataclass(frozen=True, kw_only=True)
class Exported:
    """Describes the model that a format wrote, for its card."""

    description: str  # the words before the base model's name, such as "A LoRA adapter for"
    library: str  # the Hub's name for the library that loads it
    usage: Usage
    merged: Merged | None = None
    served: Served | None = None
    notes: list[str] = field(default_factory=list)  # for the user, and not for the card


# A format writes all of the model's files into the request's folder. The card and the recipe are then added to them.
Format = Callable[[Request], Exported]
