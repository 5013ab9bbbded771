"""Tokenises texts that a head scores whole, as `transformers.pipeline` will tokenise them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sweeper.data.labels.classes import Classes
from sweeper.data.rows.examples import Conversation, Example, Labelled, Pair, label_text
from sweeper.data.rows.row import Row
from sweeper.data.tokens.encoder import PROMPT_CUT, Batch, Encoder, check_unicode
from sweeper.data.tokens.lengths import Lengths, Limits
from sweeper.data.tokens.long_prompts import PromptCutter
from sweeper.data.tokens.token_files import Asked, Encoded


def settle_limit(limits: Limits, most_positions: int | None, tokenizer: Any) -> Limits:
    """Lowers `max_length` to what the model and its tokenizer take.

    The tokenizer is given the same limit, so that `truncation=True` cuts an export's texts alike.
    """
    known = [limit for limit in (limits.max_length, most_positions, tokenizer.model_max_length) if limit]
    tokenizer.model_max_length = int(min(known))
    return replace(limits, max_length=tokenizer.model_max_length)


class TextEncoder:
    """Tokenises one text or two for each example. An example's mask holds its token types."""

    def __init__(self, encoder: Encoder, is_encoder: bool, classes: Classes) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.classes = classes
        self.has_token_types = is_encoder and "token_type_ids" in self.tokenizer("a", "b")

    def encode(self, batch: Batch) -> Iterator[Encoded]:
        """Yields the labelled texts, each with the number of its label."""
        for row, example in batch:
            assert isinstance(example, Labelled)
            for encoded in self._encode_row(row, example):
                yield replace(encoded, label=self.classes.number(example.label, row.place), targets=1)

    def encode_by_row(self, batch: Batch) -> Iterator[list[Encoded]]:
        """Yields a list for each row, which is empty if the row is dropped."""
        for row, example in batch:
            yield self._encode_row(row, self._with_prompt_cut(row, example))

    def _with_prompt_cut(self, row: Row, example: Example) -> Example:
        """Returns a pair's side without the start of a prompt that is past `max_prompt_length`."""
        limits = self.encoder.limits
        if limits.max_prompt_length is None or not limits.cuts_prompts:
            return example
        scored = _scored_text(example)
        check_unicode(row, scored.prompt)
        vocabulary = self.encoder.vocabulary
        whole = example if isinstance(example, Pair) else Pair(scored.prompt, scored.answer)
        cutter = PromptCutter(vocabulary, limits.max_prompt_length)
        cut = cutter.cut_text(whole, lambda prompt: len(vocabulary.with_bos(vocabulary.clipped_ids(prompt))))
        if cut is not whole:
            self.encoder.note(PROMPT_CUT, row)
        return cut

    def _encode_row(self, row: Row, example: Example) -> list[Encoded]:
        scored = _scored_text(example)
        check_unicode(row, *scored.texts, scored.answer)
        texts = [self.encoder.vocabulary.clipped(text) for text in scored.texts]
        tokens = self._tokenise(texts)
        if not self.encoder.admits(row, Lengths(total=len(tokens["input_ids"]))):
            return []
        max_length = self.encoder.limits.max_length
        if len(tokens["input_ids"]) > max_length:
            tokens = self._tokenise(texts, truncation=True, max_length=max_length)
        is_second_text = [self.has_token_types and bool(kind) for kind in tokens["token_type_ids"]]
        encoded = Encoded(
            ids=tokens["input_ids"],
            mask=is_second_text,
            prompt_length=len(is_second_text),
            key=scored.prompt,
            answer=scored.answer,
            asked=Asked(scored.prompt, row.fields),
        )
        return [encoded]

    def _tokenise(self, texts: list[str], **options: Any) -> Any:
        return self.tokenizer(*texts, return_token_type_ids=True, verbose=False, **options)


@dataclass(frozen=True)
class _ScoredText:
    texts: list[str]  # one or two
    prompt: str
    answer: str


def _scored_text(example: Example) -> _ScoredText:
    """Returns what the head reads of an example. An encoder reads a prompt and its answer as two texts."""
    if isinstance(example, Labelled):
        texts = [example.text]
        if example.text_pair is not None:
            texts.append(example.text_pair)
        return _ScoredText(texts, prompt="\n\n".join(filter(None, texts)), answer=label_text(example.label))
    if isinstance(example, Pair):
        return _ScoredText([example.prompt, example.completion], prompt=example.prompt, answer=example.completion)
    assert isinstance(example, Conversation)
    *earlier, answer = [message["content"] or "" for message in example.messages]
    prompt = "\n\n".join(earlier)
    return _ScoredText([prompt, answer], prompt=prompt, answer=answer)
