"""Tokenises pieces of text, and adds BOS and EOS as `data.add_special_tokens` says."""

from typing import Any

from sweeper.data.chat import templates


class Vocabulary:
    """Wraps a tokenizer. No method adds a special token unless its name says so."""

    def __init__(self, tokenizer: Any, add_special_tokens: bool | str, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.add_special_tokens = add_special_tokens
        self.max_length = max_length
        self.eos: int = tokenizer.eos_token_id
        self.bos = templates.leading_ids(tokenizer)
        self.added = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items()}
        self._newline = self.ids("\n")

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def batch_ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(batch["input_ids"])

    def clipped(self, text: str) -> str:
        """Returns a start of `text` with far more tokens than any example keeps.

        A huge row is never tokenised whole, since that takes 200 bytes a character.
        """
        enough = 2 * self.max_length + 64
        size = 8 * enough
        while size < len(text) and len(self.ids(text[:size])) < enough:
            size *= 2
        return text[:size]

    def clipped_ids(self, text: str) -> list[int]:
        return self.ids(self.clipped(text))

    def ending_ids(self, text: str, count: int) -> list[int]:
        """Returns the last tokens of a text, at least `count` of them if it has so many."""
        size = 8 * count
        while len(ids := self.ids(text[-size:])) <= count and size < len(text):
            size *= 2
        return ids

    def continuation(self, text: str) -> list[int]:
        """Tokenises `text` as in the middle of a string, without the space that SentencePiece puts before a start."""
        text = self.clipped(text)
        return tokens_after(self._newline, self.ids("\n" + text)) or self.ids(text)

    def with_bos(self, ids: list[int]) -> list[int]:
        is_present = ids[: len(self.bos)] == self.bos
        if self._must_add(is_present):
            return self.bos + ids
        return ids

    def with_eos(self, ids: list[int], text: str) -> list[int]:
        """Ends the tokens of `text` with EOS."""
        is_present = text.rstrip().endswith(self.tokenizer.eos_token)
        if self._must_add(is_present):
            return [*ids, self.eos]
        return ids

    def _must_add(self, is_present: bool) -> bool:
        if self.add_special_tokens == "auto":
            return not is_present
        return self.add_special_tokens is True


def tokens_after(start: list[int], whole: list[int]) -> list[int] | None:
    """Returns the tokens of `whole` that follow `start`, or None if a token straddles the seam.

    The start must keep the tokens that it has at inference.
    """
    if whole[: len(start)] != start:
        return None
    return whole[len(start) :]
