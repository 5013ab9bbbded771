"""Holds the steps that every kind of example takes on its way to tokens: the length limits, and the notes on them.

The kinds themselves are in `completion_encoder.py`, `chat_encoder.py`, `pair_encoder.py` and `text_encoder.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.render import Turn
from sweeper.data.notes import Notes
from sweeper.data.rows.examples import Example
from sweeper.data.rows.row import Row
from sweeper.data.tokens.lengths import Lengths, Limits
from sweeper.data.tokens.token_files import Asked, Encoded
from sweeper.data.tokens.vocabulary import Vocabulary
from sweeper.spec.settings import Data, Model

NO_TARGET = "rows were dropped: they have no target"
CUT_AWAY = "rows were dropped: no target is left after truncation"
DROPPED = "rows were dropped as too long"
TRUNCATED = "rows were truncated"
PROMPT_CUT = "rows were truncated at their prompt's start, or lost their oldest turns"
SPLIT = "rows were split"
SHORTENED = "conversations were too long, and keep only the whole turns that fit"
SEVERAL = "conversations became several examples: the model is not shown an earlier answer as it wrote it"
STOP_AS_TEXT = "conversations have a stop token inside an answer, where it is trained as text"
RUN_TOGETHER = "rows have a prompt and a completion that are joined with nothing between them"

Batch = list[tuple[Row, Example]]


@dataclass(frozen=True)
class Rendered:
    """Holds an example as text, ready to be tokenised in one batch with others."""

    texts: tuple[str, ...]  # what to tokenise
    key: str  # rows with the same key stay on one side of a split
    turns: Sequence[Turn] = ()  # of a conversation


@dataclass
class Draft:
    """Collects the tokens of one example for a causal model, before it is cut to `max_length`."""

    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    prompt_length: int = 0
    prompt: str | None = None
    answer: str = ""
    answer_bytes: int | None = 0  # of the text that carries loss, if that is known

    def add(self, ids: list[int], is_target: bool) -> None:
        self.ids += ids
        self.mask += [is_target] * len(ids)


class Encoder:
    """Holds the tokenizer and the settings that the encoders of all kinds share, and applies the length limits."""

    def __init__(self, tokenizer: Any, model: Model, data: Data, limits: Limits, notes: Notes) -> None:
        self.tokenizer = tokenizer
        self.model = model
        self.data = data
        self.limits = limits
        self.notes = notes
        self.vocabulary = Vocabulary(tokenizer, data.add_special_tokens, limits.max_length)
        self.given_template = templates.source_of(tokenizer)  # before anything is written into it
        self.exceeded: dict[str, int] = {}  # the limits that rows were past, by their settings' names
        self._last_noted: dict[str, Row] = {}

    def note(self, what: str, row: Row, fix: str | None = None) -> None:
        """Counts a row in a note. The two sides of a pair count once."""
        if self._last_noted.get(what) is not row:
            self.notes.count(what, row.place, fix)
        self._last_noted[what] = row

    def admits(self, row: Row, lengths: Lengths) -> bool:
        """Applies `too_long` to a row of these lengths, and returns whether it stays, whole or to be cut."""
        excess = self.limits.exceeded(lengths)
        if excess is None:
            return True
        if self.limits.too_long == "error":
            size = f"{excess.length:,} tokens"
            if excess.length > 2 * self.limits.max_length:  # only its start may have been tokenised
                size = f"at least {size}"
            raise row.error(f"{size}, above data.{excess.setting} ({excess.limit:,}). Raise it, or change too_long.")
        self.exceeded[excess.setting] = excess.limit
        # A prompt that is still too long has nothing left that may be cut.
        if self.limits.too_long == "truncate" and excess.setting != "max_prompt_length":
            self.note(TRUNCATED, row)
            return True
        self.note(DROPPED, row)
        return False

    def finish(self, row: Row, key: str, drafts: list[Draft]) -> Iterator[Encoded]:
        """Cuts a row's drafts to `max_length`, and yields those that still have a target.

        A first token is never a target, since nothing comes before it.
        """
        limit = self.limits.max_length
        kept = [draft for draft in drafts if any(draft.mask[1:limit])]
        if not kept:
            had_target = any(drafts[0].mask[1:])
            self.note(CUT_AWAY if had_target else NO_TARGET, row)
        elif len(kept) > 1:
            self.note(SEVERAL, row)
        for draft in kept:
            is_cut = any(draft.mask[limit:])
            is_last = draft is kept[-1]  # a chat is asked only for its last answer
            yield Encoded(
                ids=draft.ids[:limit],
                mask=[False, *draft.mask[1:limit]],
                prompt_length=min(draft.prompt_length, limit),
                key=key,
                answer=draft.answer,
                asked=Asked(draft.prompt, row.fields) if is_last else None,
                answer_bytes=None if is_cut else draft.answer_bytes,
            )


def check_unicode(row: Row, *texts: str) -> None:
    """Refuses a row with a lone surrogate, which no tokenizer takes."""
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError:
        raise half_character(row) from None


def half_character(row: Row) -> Exception:
    return row.error("this row holds half of an escaped character, such as a cut emoji. Remove it.")
