"""Builds the example of a row that has a prompt and an answer: a conversation, or two plain texts."""

from dataclasses import dataclass, replace
from typing import Any

from sweeper.data.chat.contents import Message
from sweeper.data.chat.conversations import as_list, untrained
from sweeper.data.chat.tools import drop_unknown_nulls, name_results
from sweeper.data.rows import answers, transcripts
from sweeper.data.rows.examples import Conversation, Outline, Pair
from sweeper.data.rows.fields import Fields, listed
from sweeper.data.rows.row import SPEAKER_KEYS, Missing, as_text

TRANSCRIPT = "rows hold a Human and Assistant transcript, which is read as turns"


@dataclass(frozen=True)
class Request:
    """Holds what a row asks. Only Alpaca's rows have an input or a history."""

    prompt: str
    input: str
    history: list[tuple[str, str]]  # each earlier instruction, with its response

    def as_messages(self) -> list[Message]:
        messages = []
        for instruction, response in self.history:
            messages.append({"role": "user", "content": instruction})
            messages.append({"role": "assistant", "content": response})
        question = self.prompt
        if self.input.strip():
            question = f"{self.prompt}\n\n{self.input}"
        messages.append({"role": "user", "content": question})
        return messages

    def as_alpaca_prompt(self, system: str) -> Outline:
        earlier = tuple(f"### Instruction:\n{asked}\n\n### Response:\n{said}\n\n" for asked, said in self.history)
        lead = "### Instruction:\n"
        body = self.prompt
        tail = "\n\n### Response:\n"
        if self.keeps_instruction:
            lead += f"{self.prompt}\n\n### Input:\n"
            body = self.input
        elif self.input.strip():
            tail = f"\n\n### Input:\n{self.input}{tail}"
        return Outline(system=system, earlier=earlier, lead=lead, body=body, tail=tail)

    @property
    def keeps_instruction(self) -> bool:
        """Tells whether a cut takes the input's start. Before a long input, the instruction is the question."""
        return len(self.input.strip()) > len(self.prompt)


def read_request(fields: Fields) -> Request:
    if fields.format == "alpaca":
        return Request(history=_history(fields), prompt=fields.text("instruction"), input=fields.text("input"))
    prompt = "\n\n".join([*fields.passages(), fields.text("prompt")])
    return Request(prompt, input="", history=[])


def _history(fields: Fields) -> list[tuple[str, str]]:
    name = str(fields.name("history"))
    history = []
    for exchange in as_list(fields.get("history"), fields.row, name):
        texts = [as_text(part) for part in exchange] if isinstance(exchange, list | tuple) else []
        if len(texts) != 2 or texts[0] is None or texts[1] is None:
            raise fields.row.error(f"{name} must be a list of [instruction, response] pairs.")
        instruction = Missing() if exchange[0] is None else texts[0]
        history.append((instruction, texts[1]))
    return history


def read_completion(fields: Fields) -> Pair | Conversation:
    """Returns the example of a row with a prompt or an instruction, and one or several right answers."""
    if fields.format == "completion" and _has_turns(fields):
        return _of_turns(fields)
    first, *others = answers.read_answers(fields)
    return replace(with_answer(fields, first, trains_history=True), other_answers=tuple(others))


def with_answer(fields: Fields, answer: str, trains_history: bool = False) -> Pair | Conversation:
    """Returns the row's prompt or instruction with `answer`, as a conversation if it goes in the chat template."""
    request = read_request(fields)
    asked = transcript_in(fields, request, answer)
    if asked:
        return of_transcript(fields, asked, answer)
    system = fields.system()
    if _goes_in_template(fields, request):
        fields.became_chat = True
        context = request.as_messages()
        if not trains_history:
            context = [untrained(message) for message in context]
        chat = conversation(fields, system, [*context, {"role": "assistant", "content": answer}])
        return replace(chat, instruction=f"{request.prompt}\n\n") if request.keeps_instruction else chat
    lead = system_lead(system or fields.settings.system)
    if fields.format == "alpaca":
        return request.as_alpaca_prompt(lead).with_answer(answer)
    return Outline(system=lead, body=request.prompt).with_answer(answer)


def system_lead(system: str | None) -> str:
    """Returns what a system prompt puts before a plain prompt."""
    return f"{system}\n\n" if system else ""


def transcript_in(fields: Fields, request: Request, answer: str) -> list[Message]:
    """Returns the turns of a prompt that is a transcript, if it is to become a conversation, or else none."""
    if not fields.settings.makes_turns or request.input.strip() or request.history:
        return []
    return transcripts.asked_in(request.prompt, answer)


def of_transcript(fields: Fields, asked: list[Message], answer: str) -> Conversation:
    """Returns a transcript's turns, none of them trained on, and then the answer."""
    fields.became_chat = True
    note_transcript(fields)
    *context, last = transcripts.merged([*asked, transcripts.reply(answer)])
    return conversation(fields, fields.system(), [*map(untrained, context), last])


def note_transcript(fields: Fields) -> None:
    fields.note(TRANSCRIPT, lambda: ["To keep it as the text that it is, write under data: format: bare"])


def _goes_in_template(fields: Fields, request: Request) -> bool:
    if fields.settings.format == "chat":
        return True
    is_in_template = fields.settings.is_in_template
    prompt = request.prompt + request.input
    if is_in_template is None or not prompt.strip():  # a row with no prompt asks nothing, so it is no chat
        return False
    return not is_in_template(prompt)


def conversation(
    fields: Fields, system: str | None, messages: list[Message], tools: list[dict[str, Any]] | None = None
) -> Conversation:
    """Returns the messages with the row's `system` prompt, or else the spec's, and with the row's tools."""
    has_system_turn = any(message["role"] == "system" for message in messages)
    if not system and not has_system_turn:
        system = fields.settings.system
    if system:
        opening = {"role": "system", "content": system}
        is_there = bool(messages) and messages[0] in (opening, untrained(opening))
        if not is_there:
            messages = [opening, *messages]
    tools = tools or fields.tools()
    name_results(messages)
    drop_unknown_nulls(messages, tools)
    return Conversation(messages, tools or None)


def _has_turns(fields: Fields) -> bool:
    """Returns whether the prompt is a list of turns, or the completion is."""
    if isinstance(fields.parse_turns(fields.get("prompt")), list):
        return True
    return _is_turns(fields.values.get(fields.columns.get("completion", "")))


def _is_turns(cell: Any) -> bool:
    return any(isinstance(turn, dict) and not turn.keys().isdisjoint(SPEAKER_KEYS) for turn in listed(cell))


def _of_turns(fields: Fields) -> Conversation:
    """Returns the prompt's messages, none of them trained on, and the completion's."""
    prompt = fields.parse_turns(fields.get("prompt"))
    if isinstance(prompt, list):
        context = fields.read_messages(prompt, "prompt")
    else:
        context = read_request(fields).as_messages()
    completion = fields.parse_turns(fields.get("completion")) if fields.has("completion") else None
    others: list[str] = []
    if _is_turns(completion) or (isinstance(completion, list) and any(isinstance(item, dict) for item in completion)):
        turns = fields.read_messages(listed(completion), "completion")
    elif isinstance(completion, list) and isinstance(prompt, list) and not _is_turns(prompt):
        raise fields.row.error("the prompt and the completion are lists of texts. Write each pair as its own row.")
    else:
        first, *others = answers.read_answers(fields)
        turns = [{"role": "assistant", "content": first}]
    if not isinstance(prompt, list) and turns[0]["role"] != "assistant":
        column = fields.columns["completion"]
        hints = fields.hint("To train on it", [{"messages": column}])
        raise fields.row.error("\n  ".join([f"{column} is a whole conversation, and not only an answer.", *hints]))
    chat = conversation(fields, fields.system(), [*map(untrained, context), *turns])
    return replace(chat, other_answers=tuple(others))
