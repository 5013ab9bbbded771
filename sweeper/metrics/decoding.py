"""Generated tokens to the text of an answer."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sweeper.metrics import reasoning
from sweeper.protocol.examples import Completion, Examples, Question


@dataclass(frozen=True)
class AnswerDecoder:
    """Finds the answer in the tokens that a model generates."""

    tokenizer: Any
    stops: list[int]
    lead: str | None = None  # in a chat, what the answer comes after, behind any reasoning

    def end(self, ids: list[int]) -> int | None:
        """Returns the index of the first stop token, if there is one."""
        return next((index for index, token in enumerate(ids) if token in self.stops), None)

    def text(self, ids: list[int], question: Question | None = None) -> str:
        """Returns the answer. Reasoning that never closes keeps its opening marker, which tells the metrics."""
        ids = ids[: self.end(ids)]
        marked = str(self.tokenizer.decode(ids))
        if question and (block := reasoning.opened_by(question.prompt)):
            # Outside a chat, the task may be to write the reasoning alone.
            must_close = self.lead is not None or block.closer in question.reference
            if must_close and block.closer not in marked:
                return block.opener + marked
        if self.lead is not None:
            return marked.rpartition(self.lead)[2]
        if reasoning.unclosed(marked):
            return marked
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def completion(self, ids: list[int], question: Question) -> Completion:
        """Returns the answer as GRPOTrainer gives it to a reward function."""
        if (end := self.end(ids)) is not None:
            ids = ids[: end + 1]
        text = str(self.tokenizer.decode(ids, skip_special_tokens=True))
        if isinstance(question.given, str):
            return Completion(ids=ids, given=text)
        message = self._parsed(ids, question.prompt) or {"role": "assistant", "content": text}
        return Completion(ids=ids, given=[message])

    def _parsed(self, ids: list[int], prompt: str) -> dict[str, Any] | None:
        """Returns the message with its reasoning and its calls apart, if the tokenizer can parse it."""
        message = None
        if getattr(self.tokenizer, "response_template", None) is not None:
            with contextlib.suppress(ValueError, TypeError):
                message = self.tokenizer.parse_response(ids, prefix=prompt)
        if message is None:
            return None
        return {**message, "content": (message.get("content") or "").removesuffix(self.tokenizer.eos_token)}

    def answers(self, tokens: Sequence[list[int]], questions: Sequence[Question]) -> Examples:
        """Returns all that is kept of a model's answers to these questions."""
        answered = list(zip(tokens, questions, strict=True))
        return Examples(
            answers=[self.text(ids, question) for ids, question in answered],
            cut=[index for index, ids in enumerate(tokens) if self.end(ids) is None],
            completions=[self.completion(ids, question) for ids, question in answered if question.given is not None],
        )
