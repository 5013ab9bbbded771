"""Gives the losses and the answers of a model in llama-server, as the trainer's evaluation gives them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweeper.data.prepared import Prepared
from sweeper.data.questions import prompt_ids
from sweeper.data.tokens.token_files import Split, Tokens
from sweeper.exporting.gguf.server import Generated, Server
from sweeper.metrics.decoding import AnswerDecoder
from sweeper.metrics.preference import preference_scores
from sweeper.protocol.examples import Examples, Question
from sweeper.wording import ProgressLines


def context_for(split: Split, most_new_tokens: int) -> int:
    """Returns a number of tokens that holds any example of the split, and any prompt with its answer."""
    return int(split.lengths.max()) + most_new_tokens


@dataclass(frozen=True)
class ServedModel:
    server: Server
    prepared: Prepared
    split: Split
    tokenizer: Any
    progress: ProgressLines

    @functools.cached_property
    def decoder(self) -> AnswerDecoder:
        return AnswerDecoder(self.tokenizer, self.prepared.stop_tokens(self.tokenizer), self.prepared.answer_lead())

    def losses(self, rows: Sequence[int], untuned_pair_losses: Sequence[list[float]]) -> Examples:
        """Scores these examples. For pairs, it takes the untuned model's losses on each of the split's pairs."""
        sides = [side for row in rows for side in self.split.sequences(row)]
        losses = self._with_progress("losses", self.server.map(self._summed_loss, sides), len(sides))
        if self.split.has_pairs:
            pair_losses = np.array(losses).reshape(-1, 2)
            scores = preference_scores(pair_losses, untuned=np.array(untuned_pair_losses)[list(rows)])
            return Examples(pair_losses[:, 0].tolist(), scores=scores)
        sizes = self.split.answer_bytes(functools.partial(self.tokenizer.decode, skip_special_tokens=True))
        bits = [[loss / math.log(2), sizes[row]] for loss, row in zip(losses, rows, strict=True)]
        return Examples(losses, counts={"bits_per_byte": bits})

    def with_answers(self, examples: Examples, questions: Sequence[Question], most_tokens: int) -> Examples:
        generated = self.generate(questions, most_tokens)
        answered = self.decoder.answers([answer.tokens for answer in generated], questions)
        cut = [index for index, answer in enumerate(generated) if not answer.has_stopped]
        return examples.with_answers(replace(answered, cut=cut))

    def generate(self, questions: Sequence[Question], most_tokens: int) -> list[Generated]:
        stops = self.decoder.stops

        def answer(question: Question, sequence: int) -> Generated:
            prompt = prompt_ids(self.split, question.row).tolist() or [self.tokenizer.pad_token_id]
            return self.server.generate(prompt, most_tokens, stops, sequence)

        return self._with_progress("answers", self.server.map(answer, questions), len(questions))

    def _summed_loss(self, tokens: Tokens, sequence: int) -> float:
        ids = tokens.ids.tolist()
        losses = []
        for position in np.flatnonzero(tokens.mask):
            token = ids[position]
            is_text = "\ufffd" not in self.tokenizer.decode([token])
            losses.append(self.server.loss(ids[:position], token, is_text, sequence))
        return math.fsum(losses)

    def _with_progress(self, stage: str, results: Any, count: int) -> list[Any]:
        done = []
        for result in results:
            done.append(result)
            self.progress.show(stage, len(done) / count)
        return done
