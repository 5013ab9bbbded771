"""Turns rows into examples: finds which columns hold what, and builds the example of that format."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from sweeper.data.labels.cells import LabelReader
from sweeper.data.notes import Notes
from sweeper.data.rows import column_hints, completions, missing_header, pairs, prompts, questions
from sweeper.data.rows.examples import Document, Dropped, Example
from sweeper.data.rows.fields import Fields, RowSettings
from sweeper.data.rows.layouts import LAYOUTS, OPTIONAL, Layout, formats_for
from sweeper.data.rows.row import Recognises, Row, column_key
from sweeper.data.rows.row_templates import columns_in, compile_template
from sweeper.errors import InputError, suggest
from sweeper.spec.objectives import OBJECTIVES, SFT, RowKind, TrainingObjective
from sweeper.spec.settings import Data

_ROLES: dict[RowKind, str] = {
    "completions": "text; prompt and completion; messages; or instruction, input and output",
    "pairs": "prompt, chosen and rejected, as in columns: {prompt: question, chosen: better, rejected: worse}",
    "labels": "text, label and perhaps text_pair, as in columns: {text: body, label: team}",
    "prompts": "prompt or messages, and perhaps completion for a reference, as in columns: {prompt: task}",
}
_WHAT_A_ROW_HOLDS: dict[RowKind, str] = {
    "pairs": "a preference pair",
    "completions": "one answer",
    "labels": "a labelled text",
}


class RowParser:
    """Makes examples of rows, as the spec's `data` section and its objective say."""

    def __init__(
        self,
        data: Data,
        notes: Notes | None = None,
        task: TrainingObjective = SFT,
        is_in_template: Callable[[str], bool] | None = None,
    ) -> None:
        """With `is_in_template`, each prompt that is not yet written in the chat template becomes a conversation."""
        self.task = task
        self.notes = notes or Notes()
        self.settings = _row_settings(data, is_in_template)
        self.formats_seen: set[str] = set()
        self.header_test: Recognises | None = self.recognises if data.header else None  # for the readers
        self._labels = LabelReader(task)

    def recognises(self, names: Sequence[str]) -> bool:
        """Returns whether columns of these names make a format."""
        template_columns = self.settings.template_columns
        if template_columns and template_columns.isdisjoint(map(column_key, names)):
            return False
        return self.match(names) is not None

    def match(self, names: Iterable[str]) -> Layout | None:
        """Returns the first layout that has a place for each role that the spec gives, and finds all its columns."""
        keys = {column_key(name) for name in names}
        named = self.settings.named_columns
        templates = self.settings.templates
        formats = formats_for(self.settings.format)
        for usual in LAYOUTS[self.task.rows]:
            has_roles = {*named, *templates} <= {*usual.columns, *OPTIONAL[usual.format]}
            if usual.format not in formats or not has_roles:
                continue
            columns = usual.columns | named
            if all(role in templates or columns[role] in keys for role in usual.columns):
                return Layout(usual.format, columns)
        return None

    def examples(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Example]]:
        """Yields one file's examples, each with its row. The first row decides the format."""
        layout = None
        for row in rows:
            if layout is None:
                layout = self._layout_of(row)
                self._labels = LabelReader(self.task)
            fields = Fields(row, layout, self.settings, self.notes)
            example = self._example(fields)
            if isinstance(example, Dropped):
                self.notes.count(example.why, row.place)
            elif prompts.admits(example, fields):
                is_chat = self.settings.format == "chat" or fields.became_chat
                self.formats_seen.add("chat" if is_chat else layout.format)
                if not self.task.learns_from_rewards:  # whose rewards get every column
                    fields.note_unread()
                yield row, example

    def _layout_of(self, row: Row) -> Layout:
        layout = self.match(row.fields)
        if self.header_test is None and missing_header.is_numbered(row):
            missing_header.refuse_header(row, RowParser(Data(train="unused"), task=self.task).recognises)
            if self.task.rows == "labels" and not (self.settings.named_columns or self.settings.templates):
                return missing_header.layout_by_content(row, self.notes)
        keys = {column_key(name) for name in row.fields}
        named = self.settings.named_columns
        lacks_named = any(role in named and named[role] not in keys for role in ("system", "keep"))
        if layout is None or lacks_named:
            raise InputError(f"{self._unrecognised(row)}{missing_header.hint(row, self.task, named)}")
        return layout

    def _example(self, fields: Fields) -> Example | Dropped:
        named = self.settings.named_columns
        if "keep" in named and not fields.switch("keep"):
            return Dropped(f"rows were dropped: their {named['keep']} is false")
        if self.task.rows == "pairs":
            return pairs.read_pair(fields)
        if self.task.rows == "prompts":
            return questions.read_prompt(fields)
        if fields.format == "classification":
            return self._labels.read(fields)
        if fields.format == "text":
            return self._document(fields)
        if fields.format == "chat":
            return self._chat(fields)
        if fields.format == "alpaca":
            return completions.with_answer(fields, fields.text("output"), trains_history=True)
        if isinstance(fields.get("prompt"), list):
            return completions.conversation(fields, fields.system(), completions.continued_messages(fields))
        return completions.with_answer(fields, fields.text("completion"), trains_history=True)

    def _document(self, fields: Fields) -> Example:
        if self.settings.system:
            self.notes.count("rows of plain text have no place for data.system", fields.row.place)
        return Document(fields.text("text"))

    def _chat(self, fields: Fields) -> Example:
        system = fields.system()
        messages = fields.read_messages(fields.get("messages"), "messages")
        chat = completions.conversation(fields, system, messages)
        if chat.messages and chat.messages[-1]["role"] == "user":  # as in ShareGPT's pairs
            self._refuse_other_rows(fields.row, "pairs")
        return chat

    def _unrecognised(self, row: Row) -> InputError:
        """Returns the error for a first row that has no layout."""
        names = [name for name in row.fields if name]
        shown = ", ".join(name[:40] for name in names[:30])
        for role, name in self.settings.named_columns.items():
            if name not in map(column_key, names):
                return row.error(
                    f"data.columns.{role} names {name}, but the columns are: {shown}. {suggest(name, names)}"
                )
        for kind in _WHAT_A_ROW_HOLDS:
            self._refuse_other_rows(row, kind)
        wanted = "known" if self.settings.format in ("auto", "bare") else self.settings.format
        return row.error(
            f"no {wanted} format in the columns: {shown}.\n"
            f"  Say which is which {self._where_to_name_columns(row)}\n"
            f"  The roles are {_ROLES[self.task.rows]}."
        )

    def _where_to_name_columns(self, row: Row) -> str:
        line = column_hints.for_unknown_format(row.fields, self.task)
        if line and not missing_header.lost_cells(row):
            return f"under data, such as\n    {line}"
        return "in data.columns."

    def _refuse_other_rows(self, row: Row, kind: RowKind) -> None:
        """Stops at a row of this `kind` if the objective takes another, and names the objectives that take it."""
        if kind == self.task.rows or self.settings.named_columns:
            return
        objectives = [objective for objective in OBJECTIVES.values() if objective.rows == kind]
        layout = RowParser(Data(train="unused"), task=objectives[0]).match(row.fields)
        if layout is None or layout.format == "text":
            return
        message = (
            f"this row holds {_WHAT_A_ROW_HOLDS[kind]}, which objective: {self.task.name} does not take. "
            f"Write under train: objective: {_as_choice(objectives)}"
        )
        if kind == "pairs" and self.task is SFT:
            line = column_hints.for_unknown_format(row.fields) or "columns: {completion: chosen}"
            message += f"\n  To learn only the chosen answers, write under data: {line}"
        raise row.error(message)


def _as_choice(objectives: list[TrainingObjective]) -> str:
    """Returns their names as in `dpo (or orpo or reward)`."""
    usual, *others = [objective.name for objective in objectives]
    if not others:
        return usual
    return f"{usual} (or {' or '.join(others)})"


def _row_settings(data: Data, is_in_template: Callable[[str], bool] | None) -> RowSettings:
    templates = {}
    columns_by_role: dict[str, set[str]] = {}
    for role, source in (data.template or {}).items():
        templates[str(role)] = compile_template(role, source)
        columns_by_role[role] = set(map(column_key, columns_in(source)))
    return RowSettings(
        format=data.format,
        system=data.system,
        named_columns={role: column_key(name) for role, name in data.columns.items()},
        templates=templates,
        template_columns=set().union(*columns_by_role.values()),
        prompt_template_columns=columns_by_role.get("prompt", set()),
        is_in_template=is_in_template,
    )
