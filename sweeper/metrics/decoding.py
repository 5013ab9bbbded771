"""Generated tokens to the text of an answer."""

from dataclasses import dataclass
from typing import Any

from sweeper.metrics import reasoning
from sweeper.protocol.examples import Question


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
