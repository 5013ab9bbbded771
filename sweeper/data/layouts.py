"""Rows to examples: finds which columns hold what, and builds the text, the pair or the conversation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sweeper.data.conversations import Message, as_list, read_conversation, typed
from sweeper.data.rows import Row, as_text, column_key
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
    *(("chat", {"messages": name}) for name in ("messages", "conversations", "conversation")),
    ("completion", {"prompt": "prompt", "completion": "completion"}),
    *(("alpaca", {"instruction": "instruction", "output": name}) for name in ("output", "response")),
    ("completion", {"prompt": "question", "completion": "answer"}),
    *(("completion", {"prompt": name, "completion": "response"}) for name in ("prompt", "question")),
    *(("completion", {"prompt": "input", "completion": name}) for name in ("output", "target")),
    ("text", {"text": "text"}),
    *(("chat", {"messages": name}) for name in ("data", "dialog", "turns", "chat")),
]
_OPTIONAL: dict[str, dict[str, tuple[str, ...]]] = {
    "chat": {"system": ("system", "system_prompt"), "tools": ("tools",)},
    "completion": {"system": ("system", "system_prompt")},
    "alpaca": {"input": ("input", "context"), "history": ("history",), "system": ("system", "system_prompt")},
    "text": {},
}
_TEMPLATES = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    finalize=lambda value: value if (text := as_text(value)) is None else text,
)


class Layouts:
    def __init__(self, data: Data) -> None:
        self.format = data.format
        self.named: dict[str, str] = {role: column_key(name) for role, name in data.columns.items()}
        self.templates: dict[str, jinja2.Template] = {}
        self.variables: set[str] = set()
        self.found: set[str] = set()
        for role, source in (data.template or {}).items():
            try:
                self.templates[role] = _TEMPLATES.from_string(source)
                self.variables |= jinja2.meta.find_undeclared_variables(_TEMPLATES.parse(source)) - {"row"}
            except jinja2.TemplateSyntaxError as error:
                raise InputError(f"data.template.{role} is not valid Jinja: {error.message}") from None

    def recognises(self, names: Sequence[str]) -> bool:
        keys = {column_key(name) for name in names}
        mentioned = not self.variables or any(column_key(name) in keys for name in self.variables)
        return mentioned and self._match(keys) is not None

    def _match(self, keys: set[str]) -> tuple[str, dict[str, str]] | None:
        formats = {"auto": tuple(_OPTIONAL), "chat": ("chat", "completion", "alpaca")}.get(self.format, (self.format,))
        for kind, usual in _KNOWN:
            columns = usual | self.named
            fits = kind in formats and {*self.named, *self.templates} <= {*usual, *_OPTIONAL[kind]}
            if fits and all(role in self.templates or columns[role] in keys for role in usual):
                return kind, columns
        return None

    def examples(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Example]]:
        """One file's examples. Its first row decides the layout."""
        layout = None
        for row in rows:
            values = {column_key(name): value for name, value in row.fields.items()}
            if layout is None:
                layout = self._match(set(values))
                if layout is None:
                    raise self._unrecognised(row)
                for role, name in self.named.items():
                    if name not in values and role == "system":
                        raise self._unrecognised(row)
                self.found.add("chat" if self.format == "chat" else layout[0])
            yield row, self._example(layout[0], _Fields(row, values, *layout, self.templates))

    def _unrecognised(self, row: Row) -> InputError:
        names = [name for name in row.fields if name]
        shown = ", ".join(name[:40] for name in names[:30])
        for role, name in self.named.items():
            if name not in map(column_key, names):
                return row.error(
                    f"data.columns.{role} names {name}, but the columns are: {shown}. {suggest(name, names)}"
                )
        line = f"{{prompt: {names[0]}, completion: {names[-1]}}}" if len(names) > 1 else f"{{text: {shown}}}"
        wanted = "known layout" if self.format == "auto" else f"{self.format} layout"
        return row.error(
            f"no {wanted} in the columns: {shown}.\n  Say which is which under data, such as\n    columns: {line}\n"
            "  The roles are text; prompt and completion; messages; or instruction, input and output."
        )

    def _example(self, kind: str, fields: "_Fields") -> Example:
        if kind == "text":
            return Document(fields.text("text"))
        system = fields.text("system")
        opening = [{"role": "system", "content": system}] if system.strip() else []
        if kind == "chat":
            messages = fields.conversation("messages")
            tools = typed(as_list(fields.get("tools"), fields.row, "tools"))
            return Conversation(messages if messages[:1] == opening else opening + messages, tools or None)
        if kind == "completion" and isinstance(fields.get("prompt"), list):
            context = [turn | {"untrained": True} for turn in fields.conversation("prompt")]
            if isinstance(fields.get("completion"), list):
                return Conversation(opening + context + fields.conversation("completion"))
            return Conversation([*opening, *context, {"role": "assistant", "content": fields.text("completion")}])
        if kind == "completion":
            history, request, extra, answer = [], fields.text("prompt"), "", fields.text("completion")
        else:
            history, request = fields.history(), fields.text("instruction")
            extra, answer = fields.text("input"), fields.text("output")
        if self.format == "chat":
            turns = [*history, (f"{request}\n\n{extra}" if extra.strip() else request, answer)]
            pairs = (zip(("user", "assistant"), turn, strict=True) for turn in turns)
            return Conversation(opening + [{"role": role, "content": text} for pair in pairs for role, text in pair])
        prompt = request
        if kind == "alpaca":
            prompt = "".join(f"### Instruction:\n{asked}\n\n### Response:\n{said}\n\n" for asked, said in history)
            prompt += f"### Instruction:\n{request}\n\n"
            prompt += (f"### Input:\n{extra}\n\n" if extra.strip() else "") + "### Response:\n"
        return Pair(f"{system}\n\n{prompt}" if opening else prompt, answer)


@dataclass(frozen=True)
class _Fields:
    """One row, read by role."""

    row: Row
    values: dict[str, Any]
    kind: str
    columns: dict[str, str]
    templates: Mapping[str, jinja2.Template]

    def name(self, role: str) -> str:
        optional = _OPTIONAL[self.kind].get(role, ())
        return self.columns.get(role) or next((name for name in optional if name in self.values), role)

    def get(self, role: str) -> Any:
        if role in self.templates:
            return self.render(role)
        name = self.name(role)
        if name not in self.values and role not in _OPTIONAL[self.kind]:
            raise self.row.error(f"this row has no {name}. It has: {', '.join(self.row.fields)}.")
        return self.values.get(name)

    def render(self, role: str) -> str:
        try:
            return self.templates[role].render({"row": self.row.fields, **self.values, **self.row.fields})
        except Exception as error:  # a template is the user's code, and may raise anything
            columns = ", ".join(self.values)
            raise self.row.error(f"data.template.{role} failed: {error}. The columns are: {columns}.") from None

    def text(self, role: str) -> str:
        text = as_text(self.get(role))
        if text is None:
            raise self.row.error(f"{self.name(role)} must be text, not a {type(self.get(role)).__name__}.")
        return str(text)

    def conversation(self, role: str) -> list[Message]:
        return read_conversation(self.get(role), self.row, self.name(role))

    def history(self) -> list[tuple[str, str]]:
        turns = []
        for turn in as_list(self.get("history"), self.row, self.name("history")):
            texts = [as_text(part) for part in turn] if isinstance(turn, list | tuple) else []
            if len(texts) != 2 or texts[0] is None or texts[1] is None:
                raise self.row.error(f"{self.name('history')} must be a list of [instruction, response] pairs.")
            turns.append((texts[0], texts[1]))
        return turns
