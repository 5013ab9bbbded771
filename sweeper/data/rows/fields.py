"""One row's columns, by the roles that its format gives them."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jinja2

from sweeper.data.chat.conversations import Message, as_list, read_conversation, read_system
from sweeper.data.chat.tools import match_up, read_tools
from sweeper.data.notes import Notes
from sweeper.data.rows import column_hints
from sweeper.data.rows.examples import Conversation, Pair
from sweeper.data.rows.row import Missing, Row, Uncomputed, as_switch, as_text, column_key, is_blank
from sweeper.errors import InputError
from sweeper.spec.cells import without_text

_SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolconfig", "tool_config")
OPTIONAL: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {"system": _SYSTEM, "tools": _TOOLS, "keep": ()},
    "completion": {"system": _SYSTEM, "tools": _TOOLS, "input": ("context",), "keep": ()},
    "alpaca": {"input": ("input", "context"), "history": ("history",), "system": _SYSTEM, "keep": ()},
    "text": {"keep": ()},
    "preference": {"system": _SYSTEM, "tools": _TOOLS, "input": ("context",), "keep": ()},
    "classification": {"text_pair": ("text_pair",), "keep": ()},
}
_TURNS = re.compile(r"""\s*(\[\s*)?\{.*["'](role|from)["']\s*:""", re.DOTALL)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


@dataclass
class Reading:
    """What the spec says of every row."""

    format: str
    system: str | None
    notes: Notes
    named: dict[str, str]  # columns, by role
    templates: dict[str, jinja2.Template]
    variables: set[str]  # the columns that those name
    # Where prompts go in the model's chat template by default: whether one is written in it already.
    is_in_template: Callable[[str], bool] | None = None
    prompt_variables: set[str] = field(default_factory=set)  # the columns that the prompt's template names


class Fields:
    """One row, read by role. It remembers which columns were asked for."""

    def __init__(self, parser: Reading, row: Row, values: dict[str, Any], kind: str, columns: dict[str, str]) -> None:
        self.parser, self.templates, self.notes = parser, parser.templates, parser.notes
        self.is_chat, self.default_system = parser.format == "chat", parser.system or ""
        self.row = row
        self.values = values
        self.kind = kind
        self.columns = {role: name for role, name in columns.items() if role not in parser.templates}
        self.read = {"schemaversion", *parser.variables}  # Bedrock's rows name their format
        self.unread_keys: dict[str, None] = {}
        self.became_chat = False

    def name(self, role: str) -> str | None:
        taken = (*self.columns.values(), *self.parser.variables)
        free = (name for name in OPTIONAL[self.kind].get(role, ()) if name not in taken)
        return self.columns.get(role) or next((name for name in free if not is_blank(self.values.get(name))), None)

    def get(self, role: str) -> Any:
        if role in self.templates:
            return self.render(role)
        name = self.name(role)
        if name not in self.values and role not in OPTIONAL[self.kind]:
            raise self.row.error(f"this row has no {name}. It has: {', '.join(self.row.fields)}.")
        return self.cell(name) if name else None

    def cell(self, name: str) -> Any:
        self.read.add(name)
        if isinstance(value := self.values.get(name), Uncomputed):
            raise self.row.error(
                f"cell {value} ({name}) is a formula with no stored value. Open the file in a spreadsheet, and save it."
            )
        if thing := without_text(value):
            raise self.row.error(f"{name} holds {thing}, which cannot be read as text. Convert it to a string.")
        return value

    def render(self, role: str) -> str:
        for name in self.parser.variables:
            self.cell(name)
        try:
            return self.templates[role].render({"row": self.row.fields, **self.values, **self.row.fields})
        except Exception as error:  # a template is the user's code, and may raise anything
            columns = ", ".join(self.values)
            raise self.row.error(f"data.template.{role} failed: {error}. The columns are: {columns}.") from None

    def text(self, role: str) -> str:
        value = self.get(role)
        if (text := as_text(value)) is None:
            raise self.row.error(f"{self.name(role)} must be text, not a {type(value).__name__}.")
        return str(text)

    def switch(self, role: str) -> bool:
        if (flag := as_switch(self.get(role))) is None:
            raise self.row.error(f"{self.name(role)} must be true or false, not {str(self.get(role))[:40]!r}.")
        return flag

    def context(self) -> list[str]:
        """One passage or several. A prompt that is built by a template has all that its author wants in it."""
        name = self.name("input")
        if name is None or ("prompt" in self.templates and "input" not in self.columns):
            return []
        value = self.values.get(name)
        passages = [as_text(passage) for passage in (value if isinstance(value, list) else [value])]
        if None in passages and not without_text(value):
            return []
        self.cell(name)
        return [passage for passage in passages if passage and passage.strip()]

    def system(self) -> str:
        value = self.get("system")
        text = read_system(value, self.row, str(self.name("system")), self.unread_keys.setdefault) if value else ""
        return text if text.strip() else ""

    def tools(self) -> list[dict[str, Any]]:
        value = self.get("tools") if "tools" in OPTIONAL[self.kind] else None
        listed = value.get("tools", [value]) if isinstance(value, dict) else value  # Bedrock's toolConfig
        return read_tools(as_list(listed, self.row, "tools"), self.row)

    def tools_in(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        return read_tools(as_list(request.get("tools"), self.row, "tools"), self.row)

    def structured(self, value: Any) -> Any:
        """Turns, also where a table's cell holds them as JSON or as Python wrote them."""
        if isinstance(value, str) and _TURNS.match(value):
            with contextlib.suppress(InputError, ValueError):
                (found,) = as_list(f"[{value}]", self.row, "")
                turns = found.get("messages", [found]) if isinstance(found, dict) else found
                return found if all(map(_is_turn, as_list(turns, self.row, ""))) else value
        return value

    def request(self, kind: str) -> tuple[list[tuple[str, str]], str, str]:
        """The earlier exchanges, what is asked, and Alpaca's input."""
        if kind == "alpaca":
            return self.history(), self.text("instruction"), self.text("input")
        return [], "\n\n".join([*self.context(), self.text("prompt")]), ""

    def as_turns(self, kind: str, answer: str) -> list[Message]:
        history, request, extra = self.request(kind)
        turns = [*history, (f"{request}\n\n{extra}" if extra.strip() else request, answer)]
        pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
        return [{"role": role, "content": text} for pair in pairs for role, text in pair]

    def answered(self, kind: str, answer: str, trains_history: bool = False) -> Pair | Conversation:
        """The row's prompt or instruction, with `answer`."""
        system = self.system()
        history, prompt, extra = self.request(kind)
        if self.is_chat or self.needs_template(prompt + extra):
            self.became_chat = True
            *context, last = self.as_turns(kind, answer)
            return self.chat(
                system, [*(turn if trains_history else turn | {"untrained": True} for turn in context), last]
            )
        if kind == "alpaca":
            earlier = "".join(f"### Instruction:\n{asked}\n\n### Response:\n{said}\n\n" for asked, said in history)
            prompt = f"{earlier}### Instruction:\n{prompt}\n\n"
            prompt += (f"### Input:\n{extra}\n\n" if extra.strip() else "") + "### Response:\n"
        system = system or self.default_system
        return Pair(f"{system}\n\n{prompt}" if system else prompt, answer)

    def needs_template(self, prompt: str) -> bool:
        """A row with no prompt asks nothing, so it is no chat."""
        is_in_template = self.parser.is_in_template
        return is_in_template is not None and bool(prompt.strip()) and not is_in_template(prompt)

    def chat(self, system: str, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> Conversation:
        if not any(message["role"] == "system" for message in messages):
            system = system or self.default_system
        first = {name: value for message in messages[:1] for name, value in message.items() if name != "untrained"}
        if system and first != (opening := {"role": "system", "content": system}):
            messages = [opening, *messages]
        tools = tools or self.tools()
        match_up(messages, tools)
        return Conversation(messages, tools or None)

    def conversation(self, role: str) -> list[Message]:
        return read_conversation(self.get(role), self.row, str(self.name(role)), self.unread_keys.setdefault)

    def continued_conversation(self) -> list[Message]:
        """A prompt that is a list of turns, none of them trained on, and its completion."""
        context = [turn | {"untrained": True} for turn in self.conversation("prompt")]
        if not isinstance(completion := self.get("completion"), list | dict):
            return [*context, {"role": "assistant", "content": self.text("completion")}]
        if isinstance(completion, list) and completion and not any(isinstance(turn, dict) for turn in completion):
            raise self.row.error("the prompt and the completion are lists of texts. Write each pair as its own row.")
        turns = completion if isinstance(completion, list) else [completion]
        return context + read_conversation(turns, self.row, str(self.name("completion")), self.unread_keys.setdefault)

    def history(self) -> list[tuple[str, str]]:
        turns = []
        for turn in as_list(self.get("history"), self.row, str(self.name("history"))):
            texts = [as_text(part) for part in turn] if isinstance(turn, list | tuple) else []
            if len(texts) != 2 or texts[0] is None or texts[1] is None:
                raise self.row.error(f"{self.name('history')} must be a list of [instruction, response] pairs.")
            turns.append((Missing() if turn[0] is None else texts[0], texts[1]))
        return turns

    def note_unread(self) -> None:
        notes, seen = self.notes, set()
        for name, value in reversed(self.row.fields.items()):  # of two that differ only in case, the last is read
            key = column_key(name)
            if (key not in self.read or key in seen) and not is_blank(value):
                notes.unread(f"the column {name[:40]}", self.row.place, functools.partial(self.hint, name))
            seen.add(key)
        for name in self.unread_keys:
            notes.unread(f"a message with the key {name[:40]}", self.row.place, lambda: None)

    def hint(self, name: str) -> str | None:
        if self.templates:
            return None
        columns = self.columns | ({"input": used} if (used := self.name("input")) else {})
        return column_hints.for_unread(name, self.row.fields[name], self.kind, columns, list(self.parser.named))
