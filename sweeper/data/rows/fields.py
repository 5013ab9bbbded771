"""Reads one row's columns by the roles that its format gives them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jinja2

from sweeper.data.chat.contents import Message
from sweeper.data.chat.conversations import as_list, read_conversation, read_system
from sweeper.data.chat.tools import read_tools
from sweeper.data.notes import Notes
from sweeper.data.rows import column_hints
from sweeper.data.rows.layouts import OPTIONAL, Layout
from sweeper.data.rows.row import Row, Uncomputed, as_switch, as_text, column_key, is_blank
from sweeper.errors import InputError
from sweeper.spec.inputs.cells import without_text

_TURNS = re.compile(r"""\s*(\[\s*)?\{.*["'](role|from)["']\s*:""", re.DOTALL)


@dataclass(frozen=True)
class RowSettings:
    """Holds what the spec says of every row."""

    format: str
    system: str | None
    named_columns: dict[str, str]  # by role
    templates: dict[str, jinja2.Template]  # by role
    bare_templates: dict[str, str]  # by role, the column of a template that prints it and nothing else
    template_columns: set[str]  # the columns that any template names
    prompt_template_columns: set[str]  # those that the prompt's template names
    # Where prompts go in the model's chat template by default, this tells whether one is written in it already.
    is_in_template: Callable[[str], bool] | None
    makes_turns: bool  # whether a `Human: ... Assistant: ...` transcript becomes a conversation
    objective: str


# Whether a row could be read with these `data.columns` and this objective, if the spec had them in place of its own.
CanRead = Callable[[Row, dict[str, str], str], bool]


class Fields:
    """Reads one row by role, and remembers which of its columns were asked for."""

    def __init__(self, row: Row, layout: Layout, settings: RowSettings, notes: Notes, can_read: CanRead) -> None:
        self.row = row
        self.format = layout.format
        self.settings = settings
        self.notes = notes
        self.named = settings.named_columns
        self.values = {column_key(name): value for name, value in row.fields.items()}
        self.columns = {role: name for role, name in layout.columns.items() if role not in settings.templates}
        self.became_chat = False  # whether a prompt and its answer were made a conversation
        self._can_read = can_read
        self._noted: set[str] = set()
        self._read_columns = {"schemaversion", *settings.template_columns}  # Bedrock's rows name their format
        self._unread_keys: dict[str, None] = {}  # of messages, in order

    def has(self, role: str) -> bool:
        """Returns whether the layout or a template provides this role."""
        return role in self.columns or role in self.settings.templates

    def name(self, role: str) -> str | None:
        """Returns the column that holds a role. An optional role takes a usual column that is filled and free."""
        if self.columns.get(role):
            return self.columns[role]
        for name in OPTIONAL[self.format].get(role, ()):
            is_taken = name in self.columns.values() or name in self.settings.template_columns
            if not is_taken and not is_blank(self.values.get(name)):
                return name
        return None

    def get(self, role: str) -> Any:
        """Returns a role's value, or None for an optional role that this row lacks."""
        if role in self.settings.templates:
            return self._render(role)
        name = self.name(role)
        if name not in self.values and role not in OPTIONAL[self.format]:
            raise self.row.error(f"this row has no {name}. It has: {', '.join(self.row.fields)}.")
        if not name:
            return None
        return self.cell(name)

    def cell(self, name: str) -> Any:
        """Returns a column's value, and counts the column as read."""
        self._read_columns.add(name)
        value = self.values.get(name)
        if isinstance(value, Uncomputed):
            raise self.row.error(
                f"cell {value} ({name}) is a formula with no stored value. Open the file in a spreadsheet, and save it."
            )
        textless = without_text(value)
        if textless:
            raise self.row.error(f"{name} holds {textless}, which cannot be read as text. Convert it to a string.")
        return value

    def _render(self, role: str) -> str:
        for name in self.settings.template_columns:
            self.cell(name)  # refuses a cell that has no text
        try:
            return self.settings.templates[role].render({"row": self.row.fields, **self.values, **self.row.fields})
        except Exception as error:  # a template is the user's code, and may raise anything
            columns = ", ".join(self.values)
            raise self.row.error(f"data.template.{role} failed: {error}. The columns are: {columns}.") from None

    def text(self, role: str) -> str:
        value = self.get(role)
        text = as_text(value)
        if text is None:
            raise self.row.error(f"{self.name(role)} must be text, not a {type(value).__name__}.")
        return str(text)

    def switch(self, role: str) -> bool:
        value = self.get(role)
        switch = as_switch(value)
        if switch is None:
            raise self.row.error(f"{self.name(role)} must be true or false, not {str(value)[:40]!r}.")
        return switch

    def passages(self) -> list[str]:
        """Returns the passages that go before the prompt. One that a template builds has all that its author wants."""
        name = self.name("input")
        if name is None or ("prompt" in self.settings.templates and "input" not in self.columns):
            return []
        value = self.values.get(name)
        passages = [as_text(passage) for passage in listed(value)]
        if None in passages and not without_text(value):  # it is structured, and so is left unread
            return []
        self.cell(name)
        return [passage for passage in passages if passage and passage.strip()]

    def system(self) -> str | None:
        """Returns the row's own system prompt, if it has one."""
        value = self.get("system")
        if not value:
            return None
        text = read_system(value, self.row, str(self.name("system")), self._unread_keys.setdefault)
        return text if text.strip() else None

    def tools(self) -> list[dict[str, Any]]:
        if "tools" not in OPTIONAL[self.format]:
            return []
        value = self.get("tools")
        if isinstance(value, dict):  # Bedrock's toolConfig, or a single tool
            value = value.get("tools", [value])
        return self.read_tools(value)

    def read_tools(self, value: Any) -> list[dict[str, Any]]:
        return read_tools(as_list(value, self.row, "tools"), self.row)

    def read_messages(self, value: Any, role: str) -> list[Message]:
        """Returns the messages in `value`, which came from the column of `role`."""
        return read_conversation(value, self.row, str(self.name(role)), self._unread_keys.setdefault)

    def parse_turns(self, value: Any) -> Any:
        """Returns the turns that a table's cell holds as JSON or as Python wrote them, or else `value` itself."""
        if not (isinstance(value, str) and _TURNS.match(value)):
            return value
        try:
            (parsed,) = as_list(f"[{value}]", self.row, "")
            turns = parsed
            if isinstance(parsed, dict):
                turns = parsed.get("messages", [parsed])
            if all(map(_is_turn, as_list(turns, self.row, ""))):
                return parsed
        except (InputError, ValueError):  # it is only text that looks like turns
            return value
        return value

    def note(self, what: str, hints: Callable[[], list[str]] = list) -> None:
        """Counts this row in a note, once. `hints` is called for the first such row only."""
        if what in self._noted:
            return
        self._noted.add(what)
        fix = None
        if not self.notes.find(what):
            fix = "\n  ".join(filter(None, hints()))
        self.notes.count(what, self.row.place, fix or None)

    def hint(self, condition: str, options: Iterable[dict[str, str]], objective: str | None = None) -> list[str]:
        """Returns a sentence with the first of these `data.columns` under which the row can be read, or else none."""
        for columns in options:
            if self._can_read(self.row, columns, objective or self.settings.objective):
                changed_columns = None if columns == self.named else self._as_written(columns)
                return [f"{condition}, {column_hints.what_to_write(changed_columns, objective)}"]
        return []

    def _as_written(self, columns: dict[str, str]) -> dict[str, str]:
        """Returns the columns by the names that the file gives them."""
        names = {column_key(name): name for name in self.row.fields}
        return {role: names.get(name, name) for role, name in columns.items()}

    def is_read(self, name: str) -> bool:
        return column_key(name) in self._read_columns

    def unread_texts(self) -> list[str]:
        """Returns the columns with words in them that nothing has asked for."""
        texts = [name for name, value in self.values.items() if column_hints.may_be_learnt(name, value)]
        return [name for name in texts if not self.is_read(name)]

    def note_unread(self, hints_for: Callable[["Fields", str], list[str]]) -> None:
        """Counts each filled column, and each key of a message, that nothing has asked for."""
        seen = set()
        for name, value in reversed(self.row.fields.items()):  # of two that differ only in case, the last is read
            key = column_key(name)
            if (key not in self._read_columns or key in seen) and not is_blank(value):
                self._note_unread_column(name, hints_for)
            seen.add(key)
        for name in self._unread_keys:
            self.notes.unread(f"a message with the key {name[:40]}", self.row.place)

    def _note_unread_column(self, name: str, hints_for: Callable[["Fields", str], list[str]]) -> None:
        def make_fix() -> str | None:
            return "\n  ".join(hints_for(self, name)) or None

        self.notes.unread(f"the column {name[:40]}", self.row.place, make_fix)


def listed(value: Any) -> list[Any]:
    """Returns a list as it is, and anything else as a list of one."""
    return value if isinstance(value, list) else [value]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())
