"""The `data` section, and the sources that it names."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from sweeper.spec.objectives import FORMATS
from sweeper.spec.values import AutoSwitch, Count, Number, Section, Text, Whole, either

SPLITS = ("train", "eval", "test")


class HubSource(Section):
    hub: Text
    """Dataset id, as `datasets.load_dataset` takes it; or a local file, glob or folder to take a split or slice of."""
    config: Text | None = None
    """The dataset's configuration."""
    split: Text = "train"
    """Split or slice, such as `"train[:20000]"`."""
    revision: Text | None = None
    """Branch, tag or commit."""


def _source_tag(value: Any) -> str:
    return "<hub>" if isinstance(value, dict | HubSource) else "<path>"


def _sources_tag(value: Any) -> str:
    return "<list>" if isinstance(value, list) else "<one>"


def _held_out_tag(value: Any) -> str:
    if isinstance(value, int | float):
        return "<fraction>"
    return _source_tag(value)


_Hub = Annotated[HubSource, Tag("<hub>")]
_Path = Annotated[Text, Tag("<path>")]
_Fraction = Annotated[Number, Field(gt=0, lt=1), Tag("<fraction>")]
Source = Annotated[_Hub | _Path, Discriminator(_source_tag)]
Sources = Annotated[
    Annotated[Source, Tag("<one>")] | Annotated[list[Source], Field(min_length=1), Tag("<list>")],
    Discriminator(_sources_tag),
]
HeldOut = Annotated[_Hub | _Path | _Fraction, Discriminator(_held_out_tag)]
Role = Literal[
    "text", "prompt", "completion", "messages", "instruction", "input", "output", "history", "system", "tools", "keep",
    "chosen", "rejected", "text_pair", "label",
    "answers", "ranked", "scores", "ranks", "answer_a", "answer_b", "score_a", "score_b", "winner", "winner_from_0",
    "winner_from_1", "margin",
]  # fmt: skip
TemplateRole = Literal["text", "prompt", "completion", "chosen", "rejected", "text_pair", "label"]
_FORMATS = tuple(dict.fromkeys(name for names in FORMATS.values() for name in names))


def _codec(name: str) -> str:
    if name == "auto":
        return name
    try:
        b"a".decode(name, "replace")
    except (LookupError, UnicodeError):
        raise ValueError("must be auto or a codec's name, such as utf-8 or cp1250") from None
    return name


def _number_as_name(column: Any) -> Any:
    return str(column) if type(column) is int else column


Column = Annotated[Text, BeforeValidator(_number_as_name, json_schema_input_type=Text | int)]


class Data(Section):
    train: Sources
    """The training data: a file, a glob, a folder, or `{hub: ID, config: NAME, split: "train[:20000]"}`. A list of
    them is their union."""
    eval: HeldOut | None = "auto"
    """The validation set: one source, or the fraction of `train` to hold out. Equal prompts stay on one side. `auto`
    holds out a tenth: at least 100 rows or a fifth, whichever is fewer, and at most 1,000. `null` is refused, since
    trials are ranked on these rows."""
    test: HeldOut | None = "auto"
    """The test set, written as `eval` is. Nothing is chosen by it: the winner and the untuned model are scored on it
    at the end. From 1,000 rows on, `auto` holds out a twentieth, and at most 500. `null` is none."""
    format: Literal[("auto", *_FORMATS)] = "auto"  # type: ignore[valid-type]
    """The rows' format. `auto` detects it, and puts prompts and their answers in the chat template if the model has
    one. `chat` always does so, and the others never do. `bare` detects the format as `auto` does."""
    columns: dict[Role, Column] = Field(default={})
    """Which column plays which role, such as `{prompt: mr, completion: ref}`."""
    header: bool = True
    """Whether tables have a header. Without one, `columns` counts from 0: `{text: 0, label: 1}`."""
    template: dict[TemplateRole, Text] | None = None
    """Jinja over a row's columns, such as `{prompt: "{{ task }}: {{ source }}", completion: "{{ target }}"}`."""
    system: Text | None = None
    """A system prompt for the rows that have none."""
    encoding: Annotated[Text, AfterValidator(_codec)] = "auto"
    """The text files' character encoding, such as `cp1250`. `auto` detects it, and shows any result but UTF-8."""
    loss_on: Literal["auto", "completion", "all"] = "auto"
    """Which tokens the loss counts; the others are masked. `auto` is `all` for text, else `completion`: in a chat,
    every assistant turn and its end token."""
    add_special_tokens: AutoSwitch = "auto"
    """`auto` adds BOS and EOS where the text lacks them; `true` always adds them; `false` never does."""
    max_length: Annotated[
        Literal["auto"] | Annotated[Whole, Field(ge=2)], either("auto or a number of tokens, at least 2")
    ] = "auto"
    """The maximum sequence length, in tokens. For a preference pair or an encoder-decoder, it holds on each side.
    `auto` is the model's context length."""
    max_prompt_length: Count | None = None
    """The most tokens in a prompt. A longer one [loses its start](data.md#length), and a chat its oldest turns, unless
    `too_long` is `drop` or `error`."""
    max_completion_length: Count | None = None
    """The most tokens in a completion, with its EOS."""
    too_long: Literal["auto", "truncate", "drop", "split", "error"] = "auto"
    """What becomes of an example that is too long. `auto` [cuts no answer](data.md#length). `truncate` cuts the end
    and then adds no EOS. `split` is for text only."""
    overlap: Literal["drop", "keep"] = "drop"
    """What becomes of training examples whose prompt is also in `eval` or `test`. Either way they are counted."""
    max_train_examples: Count | None = None
    """Train on a seeded sample of this size."""
    max_eval_examples: Count | None = None
    """Evaluate on a seeded sample of this size."""

    def sources(self, split: str) -> list[str | HubSource]:
        """Returns a split's sources. It has none if it is a share of `train`, or is not asked for."""
        given = getattr(self, split)
        if given is None or split in self.shares:
            return []
        return given if isinstance(given, list) else [given]

    @property
    def shares(self) -> dict[str, float | str]:
        """Returns the splits that are held out of `train`, each with its fraction or `auto`."""
        held_out = {"eval": self.eval, "test": self.test}
        return {name: given for name, given in held_out.items() if isinstance(given, float) or given == "auto"}
