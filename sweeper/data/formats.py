"""Rows to examples: finds which columns hold what, and builds the text, the pair or the conversation."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sweeper.data import column_hints
from sweeper.data.chat.conversations import Message, as_list, read_conversation, read_system
from sweeper.data.chat.tools import match_up, read_tools
from sweeper.data.notes import Notes
from sweeper.data.rows import CHAT_COLUMNS, Row, Uncomputed, as_switch, as_text, column_key, is_blank
from sweeper.errors import InputError, suggest
from sweeper.spec.settings import Data


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None


Example = Document | Pair | Conversation

# In order of preference: many chat and Alpaca datasets also carry a prompt or a rendered text column.
_KNOWN: list[tuple[str, dict[str, str]]] = [
    *(("chat", {"messages": name}) for name in CHAT_COLUMNS[:3]),
    ("completion", {"prompt": "prompt", "completion": "completion"}),
    *(("alpaca", {"instruction": "instruction", "output": name}) for name in ("output", "response")),
    ("completion", {"prompt": "question", "completion": "answer"}),
    *(("completion", {"prompt": name, "completion": "response"}) for name in ("prompt", "question")),
    *(("completion", {"prompt": "input", "completion": name}) for name in ("output", "target")),
    ("text", {"text": "text"}),
    *(("chat", {"messages": name}) for name in CHAT_COLUMNS[3:]),
]
_SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolconfig", "tool_config")
_OPTIONAL: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {"system": _SYSTEM, "tools": _TOOLS, "keep": ()},
    "completion": {"system": _SYSTEM, "tools": _TOOLS, "input": ("context",), "keep": ()},
    "alpaca": {"input": ("input", "context"), "history": ("history",), "system": _SYSTEM, "keep": ()},
    "text": {"keep": ()},
}
_TEMPLATES = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    finalize=lambda value: value if (text := as_text(value)) is None else text,
)


def columns_in(template: str) -> list[str]:
    """The columns that a `data.template` names, as variables or through `row`."""
    tree = _TEMPLATES.parse(template)
    row = nodes.Name("row", "load")
    through_row = [node.attr for node in tree.find_all(nodes.Getattr) if node.node == row]
    through_row += [getattr(node.arg, "value", "") for node in tree.find_all(nodes.Getitem) if node.node == row]
    return sorted({*jinja2.meta.find_undeclared_variables(tree), *map(str, through_row)} - {"row", ""})


class RowParser:
    def __init__(self, data: Data, notes: Notes | None = None) -> None:
        self.format, self.system = data.format, data.system
        self.notes = notes or Notes()
        self.named: dict[str, str] = {role: column_key(name) for role, name in data.columns.items()}
        self.templates: dict[str, jinja2.Template] = {}
        self.variables: set[str] = set()
        self.found: set[str] = set()
        for role, source in (data.template or {}).items():
            try:
                self.templates[role] = _TEMPLATES.from_string(source)
                self.variables |= set(map(column_key, columns_in(source)))
            except jinja2.TemplateSyntaxError as error:
                raise InputError(f"data.template.{role} is not valid Jinja: {error.message}") from None

    def recognises(self, names: Sequence[str]) -> bool:
        keys = {column_key(name) for name in names}
        return bool(not self.variables or self.variables & keys) and self._match(keys) is not None

    def _match(self, keys: set[str]) -> tuple[str, dict[str, str]] | None:
        formats = {"auto": tuple(_OPTIONAL), "chat": ("chat", "completion", "alpaca")}.get(self.format, (self.format,))
        for kind, usual in _KNOWN:
            columns = usual | self.named
            fits = kind in formats and {*self.named, *self.templates} <= {*usual, *_OPTIONAL[kind]}
            if fits and all(role in self.templates or columns[role] in keys for role in usual):
                return kind, columns
        return None

    def examples(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Example]]:
        """One file's examples. Its first row decides the format."""
        matched = None
        for row in rows:
            values = {column_key(name): value for name, value in row.fields.items()}
            if matched is None:
                matched = self._match(set(values))
                asked = {"system", "keep"} & {*self.named}
                if matched is None or any(self.named[role] not in values for role in asked):
                    raise self._unrecognised(row)
                self.found.add("chat" if self.format == "chat" else matched[0])
            fields = _Fields(self, row, values, *matched)
            if "keep" in self.named and not fields.switch("keep"):
                self.notes.count(f"rows were dropped: their {self.named['keep']} is false", row.place)
                continue
            example = self._example(matched[0], fields)
            fields.note_unread()
            yield row, example

    def _unrecognised(self, row: Row) -> InputError:
        names = [name for name in row.fields if name]
        shown = ", ".join(name[:40] for name in names[:30])
        for role, name in self.named.items():
            if name not in map(column_key, names):
                return row.error(
                    f"data.columns.{role} names {name}, but the columns are: {shown}. {suggest(name, names)}"
                )
        wanted = "known format" if self.format == "auto" else f"{self.format} format"
        line = column_hints.for_unknown_format(row.fields)
        return row.error(
            f"no {wanted} in the columns: {shown}.\n  Say which is which "
            + (f"under data, such as\n    {line}\n" if line else "in data.columns.\n")
            + "  The roles are text; prompt and completion; messages; or instruction, input and output."
        )

    def _example(self, kind: str, fields: "_Fields") -> Example:
        if kind == "text":
            if self.system:
                self.notes.count("rows of plain text have no place for data.system", fields.row.place)
            return Document(fields.text("text"))
        system = fields.system()
        if kind == "chat":
            return self._conversation(system, fields.conversation("messages"), fields)
        if kind == "completion" and isinstance(fields.get("prompt"), list):
            return self._conversation(system, fields.continued_conversation(), fields)
        if kind == "completion":
            history, extra, answer = [], "", fields.text("completion")
            request = "\n\n".join([*fields.context(), fields.text("prompt")])
        else:
            history, request = fields.history(), fields.text("instruction")
            extra, answer = fields.text("input"), fields.text("output")
        if self.format == "chat":
            turns = [*history, (f"{request}\n\n{extra}" if extra.strip() else request, answer)]
            pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
            messages = [{"role": role, "content": text} for pair in pairs for role, text in pair]
            return self._conversation(system, messages, fields)
        prompt = request
        if kind == "alpaca":
            prompt = "".join(f"### Instruction:\n{asked}\n\n### Response:\n{said}\n\n" for asked, said in history)
            prompt += f"### Instruction:\n{request}\n\n"
            prompt += (f"### Input:\n{extra}\n\n" if extra.strip() else "") + "### Response:\n"
        system = system or self.system or ""
        return Pair(f"{system}\n\n{prompt}" if system else prompt, answer)

    def _conversation(self, system: str, messages: list[Message], fields: "_Fields") -> Conversation:
        if not any(message["role"] == "system" for message in messages):
            system = system or self.system or ""
        if system and messages[:1] != (opening := [{"role": "system", "content": system}]):
            messages = opening + messages
        tools = fields.tools()
        match_up(messages, tools)
        return Conversation(messages, tools or None)


class _Fields:
    """One row, read by role. It remembers which columns were asked for."""

    def __init__(self, parser: RowParser, row: Row, values: dict[str, Any], kind: str, columns: dict[str, str]) -> None:
        self.parser = parser
        self.row = row
        self.values = values
        self.kind = kind
        self.columns = {role: name for role, name in columns.items() if role not in parser.templates}
        self.read = {"schemaversion", *parser.variables}  # Bedrock's rows name their format
        self.unread_keys: dict[str, None] = {}

    def name(self, role: str) -> str | None:
        taken = (*self.columns.values(), *self.parser.variables)
        free = (name for name in _OPTIONAL[self.kind].get(role, ()) if name not in taken)
        return self.columns.get(role) or next((name for name in free if not is_blank(self.values.get(name))), None)

    def get(self, role: str) -> Any:
        if role in self.parser.templates:
            return self.render(role)
        name = self.name(role)
        if name not in self.values and role not in _OPTIONAL[self.kind]:
            raise self.row.error(f"this row has no {name}. It has: {', '.join(self.row.fields)}.")
        return self.cell(name) if name else None

    def cell(self, name: str) -> Any:
        self.read.add(name)
        if isinstance(value := self.values.get(name), Uncomputed):
            raise self.row.error(
                f"cell {value} ({name}) is a formula with no stored value. Open the file in a spreadsheet, and save it."
            )
        return value

    def render(self, role: str) -> str:
        for name in self.parser.variables:
            self.cell(name)
        try:
            return self.parser.templates[role].render({"row": self.row.fields, **self.values, **self.row.fields})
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
        if name is None or ("prompt" in self.parser.templates and "input" not in self.columns):
            return []
        value = self.values.get(name)
        passages = [as_text(passage) for passage in (value if isinstance(value, list) else [value])]
        if None in passages:
            return []
        self.cell(name)
        return [passage for passage in passages if passage and passage.strip()]

    def system(self) -> str:
        value = self.get("system")
        text = read_system(value, self.row, str(self.name("system")), self.unread_keys.setdefault) if value else ""
        return text if text.strip() else ""

    def tools(self) -> list[dict[str, Any]]:
        value = self.get("tools") if "tools" in _OPTIONAL[self.kind] else None
        listed = value.get("tools", [value]) if isinstance(value, dict) else value  # Bedrock's toolConfig
        return read_tools(as_list(listed, self.row, "tools"), self.row)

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
            turns.append((texts[0], texts[1]))
        return turns

    def note_unread(self) -> None:
        notes, seen = self.parser.notes, set()
        for name, value in reversed(self.row.fields.items()):  # of two that differ only in case, the last is read
            key = column_key(name)
            if (key not in self.read or key in seen) and not is_blank(value):
                notes.unread(f"the column {name[:40]}", self.row.place, functools.partial(self.hint, name))
            seen.add(key)
        for name in self.unread_keys:
            notes.unread(f"a message with the key {name[:40]}", self.row.place, lambda: None)

    def hint(self, name: str) -> str | None:
        if self.parser.templates:
            return None
        columns = self.columns | ({"input": used} if (used := self.name("input")) else {})
        return column_hints.for_unread(name, self.row.fields[name], self.kind, columns, list(self.parser.named))
