"""Examples to tokens and targets: special tokens, masks and length limits."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sweeper.data.chat import ChatRenderer, Span, Unrenderable
from sweeper.data.layouts import Conversation, Document, Example, Pair
from sweeper.data.rows import Row
from sweeper.data.tokens import Encoded
from sweeper.errors import InputError
from sweeper.spec.settings import Data

NO_TARGET = "rows were dropped: they have no target"
CUT_AWAY = "rows were dropped: no target is left after truncation"
DROPPED = "rows were dropped as too long"
TRUNCATED = "rows were truncated"
SPLIT = "rows were split"


@dataclass(frozen=True)
class _Rendered:
    texts: tuple[str, ...]  # what to tokenise
    key: str  # rows with the same key stay on one side of a split
    answer: str = ""
    spans: Sequence[Span] = ()


class Encoder:
    def __init__(self, tokenizer: Any, data: Data, encoder_decoder: bool) -> None:
        self.tokenizer = tokenizer
        self.data = data
        self.encoder_decoder = encoder_decoder
        self.notes: Counter[str] = Counter()
        self.first_seen: dict[str, str] = {}
        self.eos: int = tokenizer.eos_token_id
        bare, wrapped = self.ids("a"), tokenizer("a")["input_ids"]
        self.bos: list[int] = wrapped[: wrapped.index(bare[0])]  # whatever this tokenizer puts in front
        self.newline = self.ids("\n")

    @functools.cached_property
    def chat(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.notes)

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def note(self, what: str, row: Row) -> None:
        self.notes[what] += 1
        self.first_seen.setdefault(what, row.place)

    def encode(self, batch: list[tuple[Row, Example]]) -> Iterator[Encoded]:
        rendered = [(row, example, self.render(row, example)) for row, example in batch]
        texts = [text for _, _, item in rendered if item for text in item.texts]
        offsets = any(item and item.spans for _, _, item in rendered)
        if offsets and not self.tokenizer.is_fast:
            raise InputError("Conversations need a fast tokenizer (a tokenizer.json), which this model lacks.")
        found: Any = {}
        if texts:
            options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
            found = self.tokenizer(texts, return_offsets_mapping=offsets, **options)
        at = 0
        for row, example, item in rendered:
            if item is None:
                self.note(NO_TARGET, row)
                continue
            parts = found["input_ids"][at : at + len(item.texts)]
            if isinstance(example, Document):
                yield from self.document(row, item, parts[0])
            elif isinstance(example, Pair):
                yield from self.pair(row, item, *parts)
            else:
                yield from self.conversation(row, item, parts[0], found["offset_mapping"][at])
            at += len(item.texts)

    def render(self, row: Row, example: Example) -> _Rendered | None:
        rendered = self.texts_of(row, example)
        try:
            for text in rendered.texts if rendered else ():
                text.encode()
        except UnicodeEncodeError:
            raise row.error("this row holds half of an escaped character, such as a cut emoji. Remove it.") from None
        return rendered

    def texts_of(self, row: Row, example: Example) -> _Rendered | None:
        if self.encoder_decoder and not isinstance(example, Pair):
            raise row.error("an encoder-decoder needs a prompt and a completion. Name them in data.columns.")
        if self.data.too_long == "split" and not isinstance(example, Document):
            raise row.error("too_long: split is for plain text only. Use truncate or drop.")
        if isinstance(example, Document):
            if self.data.loss_on == "completion":
                raise row.error("plain text has no completion. Set loss_on: all.")
            return _Rendered((example.text,), example.text) if example.text.strip() else None
        if isinstance(example, Pair):
            second = example.completion if self.encoder_decoder else example.prompt + example.completion
            key = example.prompt or example.completion
            return _Rendered((example.prompt, second), key, example.completion) if example.completion.strip() else None
        return self.render_conversation(row, example)

    def render_conversation(self, row: Row, example: Conversation) -> _Rendered | None:
        try:
            text, spans = self.chat.text_and_spans(example)
        except Unrenderable as error:
            raise row.error(str(error)) from None
        if not spans:
            return None
        answer = text[slice(*spans[-1])].removesuffix(self.chat.end_token or self.tokenizer.eos_token)
        return _Rendered((text,), text[: spans[0][0]], answer, spans)

    def opened(self, ids: list[int]) -> list[int]:
        mode = self.data.add_special_tokens
        return self.bos + ids if mode is True or (mode == "auto" and ids[: len(self.bos)] != self.bos) else ids

    def closed(self, ids: list[int], text: str) -> list[int]:
        mode = self.data.add_special_tokens
        present = text.rstrip().endswith(self.tokenizer.eos_token)
        return [*ids, self.eos] if mode is True or (mode == "auto" and not present) else ids

    def document(self, row: Row, item: _Rendered, body: list[int]) -> Iterator[Encoded]:
        ids = self.closed(self.opened(body), item.key)
        limit = self.data.max_length
        if self.data.too_long == "split" and len(ids) > limit:
            self.note(SPLIT, row)
            # Pieces overlap by one token, since a piece's first token is no target: each is a target exactly once.
            for start in range(0, len(ids) - 1, limit - 1):
                piece = ids[start : start + limit]
                yield Encoded(piece, [False] + [True] * (len(piece) - 1), 0, item.key)
        elif self.admits(row, max_length=len(ids)):
            yield from self.causal(row, item, ids, [True] * len(ids), 0)

    def pair(self, row: Row, item: _Rendered, prompt: list[int], second: list[int]) -> Iterator[Encoded]:
        data = self.data
        if self.encoder_decoder:
            source, target = (
                self.closed(self.opened(ids), text) for ids, text in zip((prompt, second), item.texts, strict=True)
            )
            longest = max(len(source), len(target))
            if self.admits(row, max_prompt_length=len(source), max_completion_length=len(target), max_length=longest):
                source = source[: data.max_prompt_length][: data.max_length]
                target = target[: data.max_completion_length][: data.max_length]
                mask = [False] * len(source) + [True] * len(target)
                yield Encoded(source + target, mask, len(source), item.key, item.answer)
            return
        # Where a token would straddle the seam, the prompt keeps the tokens that it has at inference.
        completion = second[len(prompt) :] if second[: len(prompt)] == prompt else self.continuation(item.answer)
        prompt, completion = self.opened(prompt), self.closed(completion, item.answer)
        total = len(prompt) + len(completion)
        if self.admits(row, max_prompt_length=len(prompt), max_completion_length=len(completion), max_length=total):
            prompt, completion = prompt[: data.max_prompt_length], completion[: data.max_completion_length]
            mask = [data.loss_on == "all"] * len(prompt) + [True] * len(completion)
            yield from self.causal(row, item, prompt + completion, mask, len(prompt))

    def continuation(self, text: str) -> list[int]:
        """`text` as it is tokenised mid-string, without the space that SentencePiece puts before a start."""
        ids = self.ids("\n" + text)
        return ids[len(self.newline) :] if ids[: len(self.newline)] == self.newline else self.ids(text)

    def conversation(self, row: Row, item: _Rendered, body: list[int], offsets: list[Span]) -> Iterator[Encoded]:
        if self.data.max_prompt_length or self.data.max_completion_length:
            raise row.error("a conversation has no single prompt or completion to limit. Use data.max_length.")
        ids = self.opened(body)
        mask, turn, last_start = [False] * (len(ids) - len(body)), 0, None
        for start, end in offsets:
            while turn < len(item.spans) - 1 and start >= item.spans[turn][1]:
                turn += 1
            mask.append(end > item.spans[turn][0] and start < item.spans[turn][1])
            if mask[-1] and turn == len(item.spans) - 1 and last_start is None:
                last_start = len(mask) - 1
        if self.data.loss_on == "all":
            mask = [True] * len(ids)
        needed = max((index + 1 for index, target in enumerate(mask) if target), default=0)
        if self.admits(row, max_length=needed):
            yield from self.causal(row, item, ids, mask, last_start or 0)

    def admits(self, row: Row, **lengths: int) -> bool:
        """Applies `too_long` to a row of these lengths; True if it stays, whole or to be cut."""
        for name, length in lengths.items():
            limit = getattr(self.data, name)
            if limit is not None and length > limit:
                if self.data.too_long == "error":
                    raise row.error(f"{length:,} tokens, above data.{name} ({limit:,}). Raise it, or change too_long.")
                self.note(DROPPED if self.data.too_long == "drop" else TRUNCATED, row)
                return self.data.too_long != "drop"
        return True

    def causal(self, row: Row, item: _Rendered, ids: list[int], mask: list[bool], prompt: int) -> Iterator[Encoded]:
        limit = self.data.max_length
        kept = [False, *mask[1:limit]]
        if any(kept):
            yield Encoded(ids[:limit], kept, min(prompt, limit), item.key, item.answer)
        else:
            self.note(CUT_AWAY if any(mask[1:]) else NO_TARGET, row)
