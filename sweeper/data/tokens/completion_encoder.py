"""Tokenises what a model learns to write: plain text, a prompt's completion, or a conversation's answers."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

from sweeper.data.chat.templates import Unrenderable
from sweeper.data.rows.examples import Conversation, Document, Example, Pair
from sweeper.data.rows.row import Row
from sweeper.data.tokens.chat_encoder import ChatEncoder
from sweeper.data.tokens.encoder import (
    NO_TARGET,
    PROMPT_CUT,
    RUN_TOGETHER,
    SPLIT,
    Batch,
    Draft,
    Encoder,
    Rendered,
    check_unicode,
    half_character,
)
from sweeper.data.tokens.lengths import Lengths
from sweeper.data.tokens.long_prompts import PromptCutter
from sweeper.data.tokens.token_files import Asked, Encoded
from sweeper.data.tokens.vocabulary import tokens_after


@contextlib.contextmanager
def _as_errors_of(row: Row) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise half_character(row) from None
    except Unrenderable as error:
        raise row.error(str(error)) from error


class CompletionEncoder:
    """Renders a batch of examples as text, tokenises all of it in one call, and marks each example's targets."""

    def __init__(self, encoder: Encoder, encoder_decoder: bool) -> None:
        self.encoder = encoder
        self.encoder_decoder = encoder_decoder
        self.data = encoder.data
        self.limits = encoder.limits
        self.vocabulary = encoder.vocabulary
        self.chats = ChatEncoder(encoder)
        self.cutter = self._make_cutter()

    def _make_cutter(self) -> PromptCutter | None:
        limit = self.limits.max_prompt_length if self.limits.cuts_prompts else None
        if self.encoder_decoder and self.limits.too_long == "truncate":  # `max_length` bounds the source too
            limit = min(limit or self.limits.max_length, self.limits.max_length)
        if limit is None:
            return None
        return PromptCutter(self.vocabulary, limit)

    def encode(self, batch: Batch) -> Iterator[Encoded]:
        return itertools.chain.from_iterable(self.encode_by_row(batch))

    def encode_by_row(self, batch: Batch) -> Iterator[list[Encoded]]:
        """Yields a list for each row: empty if the row is dropped, and longer than one if it is split."""
        batch = [(row, self._fitted(row, example)) for row, example in batch]
        renderings = [self._render(row, example) for row, example in batch]
        tokenised = iter(self._tokenise(batch, renderings))
        for (row, example), rendered in zip(batch, renderings, strict=True):
            if rendered is None:
                self.encoder.note(NO_TARGET, row)
                yield []
                continue
            parts = list(itertools.islice(tokenised, len(rendered.texts)))
            yield [
                self._with_other_answers(encoded, example) for encoded in self._encode(row, example, rendered, parts)
            ]

    def _encode(self, row: Row, example: Example, rendered: Rendered, parts: list[list[int]]) -> Iterator[Encoded]:
        if isinstance(example, Document):
            return self._document(row, example, parts[0])
        if not isinstance(example, Pair):
            return self.chats.encode(row, rendered, parts)
        if self.encoder_decoder:
            return self._source_and_target(row, example, rendered.key, source=parts[0], target=parts[1])
        return self._prompt_and_completion(row, example, rendered.key, prompt=parts[0], joined=parts[1])

    def _with_other_answers(self, encoded: Encoded, example: Example) -> Encoded:
        if encoded.asked is None or not isinstance(example, Pair | Conversation) or not example.other_answers:
            return encoded
        others = example.other_answers
        if isinstance(example, Conversation):  # as in the first answer, the reasoning is not compared
            others = tuple(map(self.chats.renderer.words_of, others))
        return replace(encoded, asked=encoded.asked._replace(other_answers=others))

    def _fitted(self, row: Row, example: Example) -> Example:
        """Returns the example with its prompt cut to the limit, if there is one."""
        self._check_settings(row, example)
        if self.cutter is None or not isinstance(example, Pair | Conversation):
            return example
        fitted: Example
        with _as_errors_of(row):
            if isinstance(example, Pair):
                check_unicode(row, example.prompt)
                fitted = self.cutter.cut_text(example, self._count_prompt_tokens)
            else:
                check_unicode(row, *(message["content"] or "" for message in example.messages))
                fitted = self.cutter.cut_chat(example, self.chats.renderer, self.limits.has_one_prompt)
        if fitted is not example:
            self.encoder.note(PROMPT_CUT, row)
        return fitted

    def _count_prompt_tokens(self, prompt: str) -> int:
        ids = self.vocabulary.with_bos(self.vocabulary.clipped_ids(prompt))
        if self.encoder_decoder:
            ids = self.vocabulary.with_eos(ids, prompt)
        return len(ids)

    def _tokenise(self, batch: Batch, renderings: list[Rendered | None]) -> list[list[int]]:
        texts: list[str] = []
        for (_, example), rendered in zip(batch, renderings, strict=True):
            if rendered is None:
                continue
            if self.limits.splits_text and isinstance(example, Document):  # all of it is kept
                texts += rendered.texts
            else:
                texts += map(self.vocabulary.clipped, rendered.texts)
        return self.vocabulary.batch_ids(texts)

    def _render(self, row: Row, example: Example) -> Rendered | None:
        """Returns the texts to tokenise, or None if the example has no target."""
        with _as_errors_of(row):
            rendered = self._texts_of(row, example)
        if rendered:
            check_unicode(row, *rendered.texts)
        return rendered

    def _check_settings(self, row: Row, example: Example) -> None:
        if self.encoder_decoder and not isinstance(example, Pair):
            raise row.error("an encoder-decoder needs a prompt and a completion. Name them in data.columns.")
        if self.data.too_long == "split" and not isinstance(example, Document):
            raise row.error("too_long: split is for plain text only. Use truncate or drop.")
        if self.data.loss_on == "completion" and isinstance(example, Document):
            raise row.error("plain text has no completion. Set loss_on: all.")

    def _texts_of(self, row: Row, example: Example) -> Rendered | None:
        if isinstance(example, Conversation):
            return self.chats.render(row, example)
        if isinstance(example, Document):
            if not example.text.strip():
                return None
            return Rendered((example.text,), key=example.text)
        assert isinstance(example, Pair)
        if not example.completion.strip():
            return None
        key = example.prompt or example.completion
        if self.encoder_decoder:
            return Rendered((example.prompt, example.completion), key)
        return Rendered((example.prompt, example.prompt + example.completion), key)

    def _document(self, row: Row, document: Document, body: list[int]) -> Iterator[Encoded]:
        text = document.text
        ids = self.vocabulary.with_eos(self.vocabulary.with_bos(body), text)
        limit = self.limits.max_length
        if self.limits.splits_text and len(ids) > limit:
            self.encoder.note(SPLIT, row)
            # Pieces overlap by one token, since a piece's first token is no target: each is a target exactly once.
            for start in range(0, len(ids) - 1, limit - 1):
                piece = ids[start : start + limit]
                mask = [False] + [True] * (len(piece) - 1)
                yield Encoded(piece, mask, prompt_length=0, key=text, asked=Asked(prompt=None, fields={}))
        elif self.encoder.admits(row, Lengths(total=len(ids))):
            draft = Draft(ids, mask=[True] * len(ids), answer_bytes=len(text.encode()))
            yield from self.encoder.finish(row, text, [draft])

    def _source_and_target(
        self, row: Row, pair: Pair, key: str, source: list[int], target: list[int]
    ) -> Iterator[Encoded]:
        """Yields the example for an encoder-decoder, where `max_length` bounds each side by itself."""
        source = self.vocabulary.with_eos(self.vocabulary.with_bos(source), pair.prompt)
        target = self.vocabulary.with_eos(self.vocabulary.with_bos(target), pair.completion)
        lengths = Lengths(total=max(len(source), len(target)), prompt=len(source), completion=len(target))
        if not self.encoder.admits(row, lengths):
            return
        source = source[-self.limits.max_length :]
        target = target[: self.limits.max_completion_length][: self.limits.max_length]
        is_cut = len(target) < lengths.completion
        yield Encoded(
            ids=source + target,
            mask=[False] * len(source) + [True] * len(target),
            prompt_length=len(source),
            key=key,
            answer=pair.completion,
            asked=Asked(pair.prompt, row.fields),
            answer_bytes=None if is_cut else len(pair.completion.encode()),
        )

    def _prompt_and_completion(
        self, row: Row, pair: Pair, key: str, prompt: list[int], joined: list[int]
    ) -> Iterator[Encoded]:
        """Yields the example for a causal model. `joined` is the prompt and the completion, tokenised as one text."""
        self._note_if_run_together(row, pair, prompt)
        completion = self._completion_ids(pair, prompt, joined)
        prompt = self.vocabulary.with_bos(prompt)
        lengths = Lengths(total=len(prompt) + len(completion), prompt=len(prompt), completion=len(completion))
        if not self.encoder.admits(row, lengths):
            return
        trains_prompt = self.data.loss_on == "all"
        draft = Draft(prompt_length=len(prompt), prompt=pair.prompt, answer=pair.completion)
        draft.add(prompt, is_target=trains_prompt)
        draft.add(completion[: self.limits.max_completion_length], is_target=True)
        if len(draft.ids) < lengths.total:
            draft.answer_bytes = None
        elif trains_prompt:
            draft.answer_bytes = len((pair.prompt + pair.completion).encode())
        else:
            draft.answer_bytes = len(pair.completion.encode())
        yield from self.encoder.finish(row, key, [draft])

    def _completion_ids(self, pair: Pair, prompt: list[int], joined: list[int]) -> list[int]:
        ids = None
        # After a longer prompt, too little of the completion may have been tokenised with it.
        if len(prompt) <= self.limits.max_length:
            ids = tokens_after(prompt, joined)
        if not ids:
            ids = self.vocabulary.continuation(pair.completion)
        return self.vocabulary.with_eos(ids, pair.completion)

    def _note_if_run_together(self, row: Row, pair: Pair, prompt: list[int]) -> None:
        if not prompt or prompt[-1] in self.vocabulary.added:
            return
        if pair.prompt[-1].isspace() or pair.completion[0].isspace():
            return
        fix = "End the prompt with a space or a line break, as it will at inference, or set data.format: chat."
        self.encoder.note(RUN_TOGETHER, row, fix)
