"""Tokenises conversations, so that each answer follows the very tokens that it would follow at inference."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sweeper.data.chat import templates
from sweeper.data.chat.render import ChatRenderer, Turn
from sweeper.data.rows.examples import Conversation
from sweeper.data.rows.row import Row
from sweeper.data.tokens.encoder import SHORTENED, STOP_AS_TEXT, Draft, Encoder, Rendered
from sweeper.data.tokens.lengths import Lengths
from sweeper.data.tokens.token_files import Encoded
from sweeper.data.tokens.vocabulary import tokens_after


class ChatEncoder:
    """Renders and tokenises conversations, and remembers what the summary says of them."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.limits = encoder.limits
        self.vocabulary = encoder.vocabulary
        self.trains_everything = encoder.data.loss_on == "all"
        self.markers: set[int] = set()  # the added tokens that conversations hold
        self.system_prompts: set[str | None] = set()  # the first two that differ; None for a conversation without one
        self.has_tools = False
        self._opening = ""  # what the chat template was made to begin with

    @functools.cached_property
    def renderer(self) -> ChatRenderer:
        """Returns the renderer. The tokenizer's template is rewritten only now, once a row needs it."""
        tokenizer = self.encoder.tokenizer
        model = self.encoder.model
        bos = self.encoder.data.add_special_tokens
        if bos == "auto" and tokenizer.chat_template and not model.chat_template:
            bos = False  # the model was tuned with its own template, and is served with it as it is
        self._opening = templates.settle(tokenizer, model.chat_template_args, bos)
        return ChatRenderer(tokenizer)

    def render(self, row: Row, conversation: Conversation) -> Rendered | None:
        """Returns the texts to tokenise, or None if no turn carries loss."""
        turns = list(self._within_reach(self.renderer.turns(conversation, lambda what: self.encoder.note(what, row))))
        if not turns:
            return None
        self._remember(conversation)
        first_asked = next((turn for turn in turns if turn.is_asked), turns[-1])
        return Rendered(_texts_of(turns), key=first_asked.prompt.removeprefix(self._opening), turns=turns)

    def _remember(self, conversation: Conversation) -> None:
        if len(self.system_prompts) < 2:
            first = conversation.messages[0]
            self.system_prompts.add(first["content"] if first["role"] == "system" else None)
        if conversation.tools:
            self.has_tools = True

    def _within_reach(self, turns: Iterator[Turn]) -> Iterator[Turn]:
        """Yields up to the first turn whose prompt alone is too long. Each later one would be rendered in vain."""
        max_length = self.limits.max_length
        room = 4 * max_length  # characters; a prompt is tokenised only when it may be too long
        for turn in turns:
            yield turn
            if len(turn.prompt) > room:
                token_count = len(self.vocabulary.clipped_ids(turn.prompt))
                if token_count >= max_length:
                    return
                room = len(turn.prompt) * max_length // token_count

    def encode(self, row: Row, rendered: Rendered, parts: list[list[int]]) -> Iterator[Encoded]:
        """Yields the conversation's examples. `parts` are the tokens of `rendered.texts`."""
        drafts, lengths = self._join(row, rendered.turns, parts)
        # What the template prints after the last answer was tokenised behind that answer's stop token.
        drafts[-1].add(parts[-1][1:], is_target=self.trains_everything)
        if self.trains_everything:
            lengths[-1] = Lengths(len(drafts[-1].ids), prompt=lengths[-1].prompt, completion=lengths[-1].completion)
        fitting = self._count_fitting(lengths)
        if self.limits.keeps_turns and 0 < fitting < len(lengths):
            self.encoder.note(SHORTENED, row)
            drafts, lengths = self._join(row, rendered.turns[:fitting], parts)
        if self.limits.has_one_prompt:
            lengths = [replace(turn, prompt=lengths[0].prompt) for turn in lengths]
        if not self.encoder.admits(row, _longest(lengths)):
            return
        drafts = self._up_to_long_answer(row, rendered.turns, parts, lengths) or drafts
        for draft in drafts:
            self.markers |= self.vocabulary.added.keys() & set(draft.ids)
        yield from self.encoder.finish(row, rendered.key, drafts)

    def _up_to_long_answer(
        self, row: Row, turns: Sequence[Turn], parts: list[list[int]], lengths: list[Lengths]
    ) -> list[Draft]:
        """Returns the examples that end inside the first answer past `max_completion_length`, if there is one."""
        limit = self.limits.max_completion_length
        for index, turn_lengths in enumerate(lengths):
            if limit is not None and turn_lengths.completion > limit:
                drafts, _ = self._join(row, turns[: index + 1], parts)
                excess = turn_lengths.completion - limit
                del drafts[-1].ids[-excess:]
                del drafts[-1].mask[-excess:]
                drafts[-1].answer_bytes = None
                return drafts
        return []

    def _count_fitting(self, lengths: list[Lengths]) -> int:
        """Returns how many turns come before the first that is past a limit."""
        for index, turn_lengths in enumerate(lengths):
            if self.limits.exceeded(turn_lengths):
                return index
        return len(lengths)

    def _join(self, row: Row, turns: Sequence[Turn], parts: list[list[int]]) -> tuple[list[Draft], list[Lengths]]:
        """Joins turns into as few examples as can be, and returns those and each turn's lengths.

        A new example begins wherever a prompt's tokens are not those so far and some more.
        """
        drafts: list[Draft] = []
        lengths = []
        previous = None
        may_continue = False
        for index, turn in enumerate(turns):
            prompt_ids, joined_ids = parts[2 * index : 2 * index + 2]
            if may_continue and _follows(turn, previous):
                drafts[-1].add(prompt_ids[1:], is_target=self.trains_everything)  # the stop token is there already
            else:
                drafts.append(self._begin(turn, prompt_ids, previous))
            draft = drafts[-1]
            prompt_length = len(draft.ids)
            self._record_turn(draft, turn)
            may_continue = self._add_answer(row, draft, turn, tokens_after(prompt_ids, joined_ids))
            lengths.append(Lengths(len(draft.ids), prompt=prompt_length, completion=len(draft.ids) - prompt_length))
            previous = turn
        return drafts, lengths

    def _begin(self, turn: Turn, prompt_ids: list[int], previous: Turn | None) -> Draft:
        """Returns a new example that holds the turn's prompt."""
        if _follows(turn, previous):  # only the new part of the prompt was tokenised
            prompt_ids = self.vocabulary.clipped_ids(turn.prompt)
        first_target = len(prompt_ids)
        if self.trains_everything:  # all but what an earlier example was trained on
            new_from = turn.prompt.rfind(turn.first_new_text) if previous else 0
            if new_from >= 0:
                first_target = len(self.vocabulary.clipped_ids(turn.prompt[:new_from]))
        return Draft(list(prompt_ids), mask=[index >= first_target for index in range(len(prompt_ids))])

    def _record_turn(self, draft: Draft, turn: Turn) -> None:
        """Makes this turn the one that the example is asked for, if its prompt fits, and counts its answer's bytes."""
        if len(draft.ids) < self.limits.max_length:
            draft.prompt_length = len(draft.ids)
            draft.prompt = turn.prompt
            draft.answer = turn.answer.removesuffix(turn.stop).rpartition(self.renderer.dialect.answer_lead)[2]
        if self.trains_everything or draft.answer_bytes is None:
            draft.answer_bytes = None
        else:
            draft.answer_bytes += len(turn.row_text.encode())

    def _add_answer(self, row: Row, draft: Draft, turn: Turn, answer_ids: list[int] | None) -> bool:
        """Adds the turn's answer, and returns whether it has the tokens that the next turn's prompt has for it."""
        inner_stops = self.renderer.dialect.any_stop.finditer(turn.answer.removesuffix(turn.stop))
        cuts = [stop.start() + 1 for stop in inner_stops]  # cut in two, a stop token is tokenised as text
        if cuts:
            self.encoder.note(STOP_AS_TEXT, row)
        elif answer_ids:
            draft.add(answer_ids, is_target=True)
            return True
        for start, end in itertools.pairwise([0, *cuts, len(turn.answer)]):
            draft.add(self.vocabulary.continuation(turn.answer[start:end]), is_target=True)
        return False


def _texts_of(turns: list[Turn]) -> tuple[str, ...]:
    """Returns each turn's prompt, alone and with its answer, and last what the template prints after them all."""
    texts = []
    previous = None
    for turn in turns:
        prompt = turn.prompt
        if previous and _follows(turn, previous):
            # Text is split at added tokens first, so what follows a stop token can be tokenised without the rest.
            prompt = prompt[len(previous.prompt + previous.answer) - len(previous.stop) :]
        texts += [prompt, prompt + turn.answer]
        previous = turn
    return (*texts, turns[-1].stop + turns[-1].rest)


def _follows(turn: Turn, previous: Turn | None) -> bool:
    """Returns whether the turn's prompt begins with all of the previous turn, as the model wrote it."""
    return previous is not None and turn.prompt.startswith(previous.prompt + previous.answer)


def _longest(lengths: list[Lengths]) -> Lengths:
    return Lengths(
        total=max(turn.total for turn in lengths),
        prompt=max(turn.prompt for turn in lengths),
        completion=max(turn.completion for turn in lengths),
    )
