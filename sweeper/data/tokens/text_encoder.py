"""Texts that a head scores whole, tokenised as `transformers.pipeline` will tokenise them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sweeper.data.rows.examples import Conversation, Example, Labelled, Pair
from sweeper.data.rows.labels import Classes
from sweeper.data.rows.row import Row
from sweeper.data.tokens.encoder import Encoder
from sweeper.data.tokens.token_files import Encoded


class TextEncoder:
    """An example's mask holds its token types."""

    def __init__(self, encoder: Encoder, most_positions: int | None, is_encoder: bool) -> None:
        self.encoder, self.tokenizer, self.classes = encoder, encoder.tokenizer, Classes()
        self.has_types = is_encoder and "token_type_ids" in self.tokenizer("a", "b")
        self.limit = int(
            min(filter(None, (encoder.limits.max_length, most_positions, self.tokenizer.model_max_length)))
        )
        self.tokenizer.model_max_length = self.limit  # so that `truncation=True` cuts an export's texts alike
        encoder.limits = replace(encoder.limits, max_length=self.limit)

    def encode(self, batch: list[tuple[Row, Example]]) -> Iterator[Encoded]:
        for (row, example), found in zip(batch, self.encode_each(batch), strict=True):
            assert isinstance(example, Labelled)
            for each in found:
                yield replace(each, extra=self.classes.number(example.label, row.place), targets=1)

    def encode_each(self, batch: list[tuple[Row, Example]]) -> Iterator[list[Encoded]]:
        for row, example in batch:
            first, second, answer = _texts(example)
            try:
                asked = "\n\n".join(filter(None, (first, second))) if isinstance(example, Labelled) else first
                f"{first}{second}{answer}".encode()
            except UnicodeEncodeError:
                raise row.error(
                    "this row holds half of an escaped character, such as a cut emoji. Remove it."
                ) from None
            texts = [self.encoder.clipped(text) for text in (first, second) if text is not None]
            found = self._tokenised(texts)
            if not self.encoder.admits(row, max_length=len(found["input_ids"])):
                yield []
                continue
            if len(found["input_ids"]) > self.limit:
                found = self._tokenised(texts, truncation=True, max_length=self.limit)
            types = [bool(kind and self.has_types) for kind in found["token_type_ids"]]
            yield [Encoded(found["input_ids"], types, len(types), asked, answer, (asked, row.fields))]

    def _tokenised(self, texts: list[str], **options: Any) -> Any:
        return self.tokenizer(*texts, return_token_type_ids=True, verbose=False, **options)


def _texts(example: Example) -> tuple[str, str | None, str]:
    """The text, the second one, and the right answer. An encoder reads a prompt and its answer as two texts."""
    if isinstance(example, Labelled):
        return example.text, example.text_pair, example.label
    if isinstance(example, Pair):
        return example.prompt, example.completion, example.completion
    assert isinstance(example, Conversation)
    *earlier, answer = (message["content"] or "" for message in example.messages)
    return "\n\n".join(earlier), answer, answer
