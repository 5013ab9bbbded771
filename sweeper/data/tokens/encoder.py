"""Examples to tokens and targets: special tokens, masks and length limits."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.render import ChatRenderer, Turn
from sweeper.data.chat.templates import Unrenderable
from sweeper.data.notes import Notes
from sweeper.data.rows.examples import Conversation, Document, Example, Pair
from sweeper.data.rows.row import Row
from sweeper.data.tokens.lengths import Limits
from sweeper.data.tokens.token_files import Encoded
from sweeper.spec.settings import Data, Model

NO_TARGET = "rows were dropped: they have no target"
CUT_AWAY = "rows were dropped: no target is left after truncation"
DROPPED = "rows were dropped as too long"
TRUNCATED = "rows were truncated"
SPLIT = "rows were split"
SHORTENED = "conversations were too long, and keep only the whole turns that fit"
SEVERAL = "conversations became several examples: the model is not shown an earlier answer as it wrote it"
STOP_AS_TEXT = "conversations have a stop token inside an answer, where it is trained as text"
RUN_TOGETHER = "rows have a prompt and a completion that are joined with nothing between them"


@dataclass(frozen=True)
class _Rendered:
    texts: tuple[str, ...]  # what to tokenise
    key: str  # rows with the same key stay on one side of a split
    answer: str = ""
    turns: Sequence[Turn] = ()


@dataclass
class _Sequence:
    """Turns of one conversation, each of whose prompts begins with all that came before."""

    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    prompt_length: int = 0
    answer: str = ""
    prompt: str | None = None
    size: int = 0  # the bytes of its answers' text, or -1 if that is not known

    def add(self, ids: list[int], target: bool) -> None:
        self.ids += ids
        self.mask += [target] * len(ids)


class Encoder:
    def __init__(
        self, tokenizer: Any, model: Model, data: Data, limits: Limits, encoder_decoder: bool, notes: Notes
    ) -> None:
        self.tokenizer = tokenizer
        self.model = model
        self.data = data
        self.limits = limits
        self.passed: set[str] = set()  # the limits that rows were past
        self.encoder_decoder = encoder_decoder
        self.notes = notes
        self.noted: dict[str, Row] = {}
        self.eos: int = tokenizer.eos_token_id
        self.bos = templates.leading_ids(tokenizer)
        self.newline = self.ids("\n")
        self.added = {id: token.content for id, token in tokenizer.added_tokens_decoder.items()}
        self.opening = ""  # what the chat template was made to begin with
        self.markers: set[int] = set()  # the added tokens that conversations hold
        self.systems: set[str | None] = set()  # the first two system prompts of conversations
        self.has_tools = False
        self.given_template = templates.source_of(tokenizer)

    @functools.cached_property
    def chat(self) -> ChatRenderer:
        bos = self.data.add_special_tokens
        if bos == "auto" and self.tokenizer.chat_template and not self.model.chat_template:
            bos = False  # the model was tuned with its own template, and is served with it as it is
        self.opening = templates.settle(self.tokenizer, self.model.chat_template_args, bos)
        return ChatRenderer(self.tokenizer)

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def clipped(self, text: str) -> str:
        """A start of `text` with far more tokens than any example keeps. Tokenising takes 200 bytes a character."""
        enough = 2 * self.limits.max_length + 64
        size = 8 * enough
        while size < len(text) and len(self.ids(text[:size])) < enough:
            size *= 2
        return text[:size]

    def note(self, what: str, row: Row, mend: str | None = None) -> None:
        if self.noted.get(what) is not row:  # the two sides of a pair count once
            self.notes.count(what, row.place, mend)
        self.noted[what] = row

    def encode(self, batch: list[tuple[Row, Example]]) -> Iterator[Encoded]:
        return itertools.chain.from_iterable(self.encode_each(batch))

    def encode_each(self, batch: list[tuple[Row, Example]]) -> Iterator[list[Encoded]]:
        rendered = [(row, example, self.render(row, example)) for row, example in batch]
        texts: list[str] = []
        for _, example, item in rendered:
            is_kept_whole = self.limits.splits_text and isinstance(example, Document)
            if item is not None:
                texts += item.texts if is_kept_whole else map(self.clipped, item.texts)
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        found = iter(self.tokenizer(texts, **options)["input_ids"] if texts else ())
        for row, example, item in rendered:
            if item is None:
                self.note(NO_TARGET, row)
                yield []
                continue
            parts = list(itertools.islice(found, len(item.texts)))
            if isinstance(example, Document):
                yield list(self.document(row, item, parts[0]))
            elif isinstance(example, Pair):
                yield list(self.pair(row, item, *parts))
            else:
                yield list(self.conversation(row, item, parts))

    def render(self, row: Row, example: Example) -> _Rendered | None:
        try:
            rendered = self.texts_of(row, example)
            for text in rendered.texts if rendered else ():
                text.encode()
        except UnicodeEncodeError:
            raise row.error("this row holds half of an escaped character, such as a cut emoji. Remove it.") from None
        except Unrenderable as error:
            raise row.error(str(error)) from error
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
        assert isinstance(example, Conversation)
        return self.render_conversation(row, example)

    def render_conversation(self, row: Row, example: Conversation) -> _Rendered | None:
        if self.limits.too_long == "truncate" and (self.data.max_prompt_length or self.data.max_completion_length):
            raise row.error(
                "a conversation has no single prompt or completion to truncate. Use data.max_length, or keep prompts "
                "and completions out of the chat template with data.format: bare."
            )
        noted: dict[str, None] = {}
        turns = list(self.within_reach(self.chat.turns(example, noted.setdefault)))
        for what in noted:
            self.note(what, row)
        if not turns:
            return None
        if len(self.systems) < 2:
            self.systems.add(example.messages[0]["content"] if example.messages[0]["role"] == "system" else None)
        self.has_tools |= bool(example.tools)
        texts: list[str] = []
        for before, turn in zip([None, *turns], turns, strict=False):
            # Text is split at added tokens first, so what follows a stop token can be tokenised without the rest.
            known = len(before.prompt + before.answer) - len(before.stop) if before and _follows(turn, before) else 0
            texts += [turn.prompt[known:], turn.prompt[known:] + turn.answer]
        key = next((turn for turn in turns if turn.is_asked), turns[-1]).prompt.removeprefix(self.opening)
        return _Rendered((*texts, turns[-1].stop + turns[-1].rest), key, turns=turns)

    def within_reach(self, turns: Iterator[Turn]) -> Iterator[Turn]:
        """Up to the first turn whose prompt alone is too long. Each later one would be rendered in vain."""
        room = 4 * self.limits.max_length
        for turn in turns:
            yield turn
            if len(turn.prompt) > room:
                if (count := len(self.ids(self.clipped(turn.prompt)))) >= self.limits.max_length:
                    return
                room = len(turn.prompt) * self.limits.max_length // count

    def opened(self, ids: list[int]) -> list[int]:
        mode = self.data.add_special_tokens
        return self.bos + ids if mode is True or (mode == "auto" and ids[: len(self.bos)] != self.bos) else ids

    def closed(self, ids: list[int], text: str) -> list[int]:
        mode = self.data.add_special_tokens
        present = text.rstrip().endswith(self.tokenizer.eos_token)
        return [*ids, self.eos] if mode is True or (mode == "auto" and not present) else ids

    def document(self, row: Row, item: _Rendered, body: list[int]) -> Iterator[Encoded]:
        ids = self.closed(self.opened(body), item.key)
        limit = self.limits.max_length
        if self.limits.splits_text and len(ids) > limit:
            self.note(SPLIT, row)
            # Pieces overlap by one token, since a piece's first token is no target: each is a target exactly once.
            for start in range(0, len(ids) - 1, limit - 1):
                piece = ids[start : start + limit]
                yield Encoded(piece, [False] + [True] * (len(piece) - 1), 0, item.key, asked=(None, {}), extra=-1)
        elif self.admits(row, max_length=len(ids)):
            yield from self.causal(row, item, [_Sequence(ids, [True] * len(ids), size=len(item.key.encode()))])

    def pair(self, row: Row, item: _Rendered, prompt: list[int], second: list[int]) -> Iterator[Encoded]:
        data = self.data
        limit = self.limits.max_length
        if self.encoder_decoder:
            source, target = (
                self.closed(self.opened(ids), text) for ids, text in zip((prompt, second), item.texts, strict=True)
            )
            longest = max(len(source), len(target))
            if self.admits(row, max_prompt_length=len(source), max_completion_length=len(target), max_length=longest):
                is_whole = len(target) <= min(data.max_completion_length or limit, limit)
                size = len(item.answer.encode()) if is_whole else -1
                source = source[: data.max_prompt_length][:limit]
                target = target[: data.max_completion_length][:limit]
                mask = [False] * len(source) + [True] * len(target)
                yield Encoded(
                    source + target, mask, len(source), item.key, item.answer, (item.texts[0], row.fields), size
                )
            return
        if prompt and prompt[-1] not in self.added and not (item.texts[0][-1].isspace() or item.answer[0].isspace()):
            mend = "End the prompt with a space or a line break, as it will at inference, or set data.format: chat."
            self.note(RUN_TOGETHER, row, mend)
        # After a long prompt, too little of the completion may have been tokenised with it.
        completion = _after(prompt, second) if len(prompt) <= limit else None
        completion = self.closed(completion or self.continuation(item.answer), item.answer)
        prompt = self.opened(prompt)
        total = len(prompt) + len(completion)
        if self.admits(row, max_prompt_length=len(prompt), max_completion_length=len(completion), max_length=total):
            prompt, completion = prompt[: data.max_prompt_length], completion[: data.max_completion_length]
            mask = [data.loss_on == "all"] * len(prompt) + [True] * len(completion)
            size = len((item.texts[1] if data.loss_on == "all" else item.answer).encode()) if len(mask) == total else -1
            sequence = _Sequence(prompt + completion, mask, len(prompt), item.answer, item.texts[0], size)
            yield from self.causal(row, item, [sequence])

    def continuation(self, text: str) -> list[int]:
        """`text` as it is tokenised mid-string, without the space that SentencePiece puts before a start."""
        text = self.clipped(text)
        return _after(self.newline, self.ids("\n" + text)) or self.ids(text)

    def conversation(self, row: Row, item: _Rendered, parts: list[list[int]]) -> Iterator[Encoded]:
        sequences, lengths = self.joined(row, item.turns, parts)
        everything = self.data.loss_on == "all"
        sequences[-1].add(parts[-1][1:], everything)  # what the template prints after the last answer
        if everything:
            lengths[-1]["max_length"] = len(sequences[-1].ids)
        too_long = [index for index, own in enumerate(lengths) if self.limits.exceeded(own)]
        if self.limits.keeps_turns and too_long and too_long[0] > 0:
            self.note(SHORTENED, row)
            sequences, lengths = self.joined(row, item.turns[: too_long[0]], parts)
        if self.admits(row, **{name: max(own[name] for own in lengths) for name in lengths[0]}):
            self.markers |= self.added.keys() & {id for sequence in sequences for id in sequence.ids}
            yield from self.causal(row, item, sequences)

    def joined(
        self, row: Row, turns: Sequence[Turn], parts: list[list[int]]
    ) -> tuple[list[_Sequence], list[dict[str, int]]]:
        """The sequences, and each turn's lengths by the name of their limit.

        A new sequence begins wherever a prompt's tokens are not those so far and some more.
        """
        everything, dialect = self.data.loss_on == "all", self.chat.dialect
        sequences: list[_Sequence] = []
        lengths = []
        before = None
        for index, turn in enumerate(turns):
            head, whole = parts[2 * index : 2 * index + 2]
            if _follows(turn, before):
                sequences[-1].add(head[1:], everything)
            else:
                sequences.append(self.begun(turn, head, turns[index - 1] if index else None))
            sequence, words = sequences[-1], turn.answer.removesuffix(turn.stop)
            asked = len(sequence.ids)
            if asked < self.limits.max_length:
                sequence.prompt_length, sequence.answer = asked, words.rpartition(dialect.answer_lead)[2]
                sequence.prompt = turn.prompt
            sequence.size = -1 if everything else sequence.size + len(turn.said.encode())
            if cuts := [found.start() + 1 for found in dialect.any_stop.finditer(words)]:
                self.note(STOP_AS_TEXT, row)
            answer = None if cuts else _after(head, whole)
            pieces = (turn.answer[start:end] for start, end in itertools.pairwise([0, *cuts, None]))
            sequence.add(answer or [id for piece in pieces for id in self.continuation(piece)], True)
            before = turn if answer else None
            total = len(sequence.ids)
            lengths.append({"max_prompt_length": asked, "max_completion_length": total - asked, "max_length": total})
        return sequences, lengths

    def begun(self, turn: Turn, head: list[int], before: Turn | None) -> _Sequence:
        ids = self.ids(self.clipped(turn.prompt)) if _follows(turn, before) else list(head)
        known = len(ids)
        if self.data.loss_on == "all":  # all but what an earlier sequence was trained on
            new_from = turn.prompt.rfind(turn.heard) if before else 0
            known = len(self.ids(self.clipped(turn.prompt[:new_from]))) if new_from >= 0 else known
        return _Sequence(ids, [index >= known for index in range(len(ids))])

    def admits(self, row: Row, **lengths: int) -> bool:
        """Applies `too_long` to a row of these lengths; True if it stays, whole or to be cut."""
        name = self.limits.exceeded(lengths)
        if name is None:
            return True
        if self.limits.too_long == "error":
            size = f"{'at least ' * (lengths[name] > 2 * self.limits.max_length)}{lengths[name]:,} tokens"
            raise row.error(
                f"{size}, above data.{name} ({getattr(self.limits, name):,}). Raise it, or change too_long."
            )
        self.passed.add(name)
        is_cut = self.limits.too_long == "truncate"
        self.note(TRUNCATED if is_cut else DROPPED, row)
        return is_cut

    def causal(self, row: Row, item: _Rendered, sequences: list[_Sequence]) -> Iterator[Encoded]:
        limit = self.limits.max_length
        kept = [sequence for sequence in sequences if any(sequence.mask[1:limit])]
        if not kept:
            self.note(CUT_AWAY if any(sequences[0].mask[1:]) else NO_TARGET, row)
        elif len(kept) > 1:
            self.note(SEVERAL, row)
        for sequence in kept:
            mask, prompt_length = [False, *sequence.mask[1:limit]], min(sequence.prompt_length, limit)
            size = -1 if any(sequence.mask[limit:]) else sequence.size
            asked = (sequence.prompt, row.fields) if sequence is kept[-1] else None  # a chat's last answer
            yield Encoded(sequence.ids[:limit], mask, prompt_length, item.key, sequence.answer, asked, size)


def _follows(turn: Turn, before: Turn | None) -> bool:
    return before is not None and turn.prompt.startswith(before.prompt + before.answer)


def _after(start: list[int], whole: list[int]) -> list[int] | None:
    """None where a token straddles the seam: the start must keep the tokens that it has at inference."""
    return whole[len(start) :] if whole[: len(start)] == start else None
