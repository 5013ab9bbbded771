"""Turns rows into examples: finds which columns hold what, and builds the example of that format."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from sweeper.data.labels.cells import LabelReader
from sweeper.data.labels.columns import WEAK_LABELS
from sweeper.data.notes import Notes
from sweeper.data.rows import column_hints, completions, missing_header, pairs, prompts, questions, transcripts, unread
from sweeper.data.rows.examples import Document, Dropped, Example
from sweeper.data.rows.fields import Fields, RowSettings
from sweeper.data.rows.layouts import LAYOUTS, OPTIONAL, VERDICT_ROLES, Layout, formats_for
from sweeper.data.rows.row import Recognises, Row, column_key
from sweeper.data.rows.row_templates import bare_column, columns_in, compile_template
from sweeper.errors import InputError, suggest
from sweeper.spec.objectives import FORMATS, OBJECTIVES, SFT, RowKind, TrainingObjective
from sweeper.spec.settings import Data

_ROLES: dict[RowKind, str] = {
    "completions": "text; prompt and completion; prompt and answers; messages; or instruction, input and output",
    "pairs": "prompt, with chosen and rejected; with answer_a, answer_b and winner; or with answers, a list",
    "labels": "text, label and perhaps text_pair, as in columns: {text: body, label: team}",
    "prompts": "prompt or messages, and perhaps completion for a reference, as in columns: {prompt: task}",
}
_WHAT_A_ROW_HOLDS: dict[RowKind, str] = {
    "pairs": "a preference pair",
    "completions": "one answer",
    "labels": "a labelled text",
}
_TRANSCRIPT_AS_TEXT = "rows hold a Human and Assistant transcript, all of which is trained on as plain text"
# The optional roles whose column must be there if the spec names it. `scores` and `ranks` may be keys in a list.
_NEEDED_IF_NAMED = ("system", "keep", "answers", "score_a", "score_b", *VERDICT_ROLES)


class RowParser:
    """Makes examples of rows, as the spec's `data` section and its objective say."""

    def __init__(
        self,
        data: Data,
        notes: Notes | None = None,
        task: TrainingObjective = SFT,
        is_in_template: Callable[[str], bool] | None = None,
        takes_chats: bool = True,
    ) -> None:
        """With `is_in_template`, each prompt that is not yet written in the chat template becomes a conversation.

        Without `takes_chats`, as for an encoder, a transcript stays text.
        """
        self.data = data
        self.task = task
        self.notes = notes or Notes()
        self.settings = _row_settings(data, task, is_in_template, takes_chats)
        self.formats_seen: set[str] = set()
        self.header_test: Recognises | None = self.recognises if data.header else None  # for the readers
        self._labels = LabelReader(task)

    def recognises(self, names: Sequence[str]) -> bool:
        """Returns whether columns of these names make a format."""
        template_columns = self.settings.template_columns
        if template_columns and template_columns.isdisjoint(map(column_key, names)):
            return False
        return any(self._layouts_for(names))

    def match(self, names: Iterable[str]) -> Layout | None:
        """Returns the layout of which these names leave no doubt."""
        return next((layout for layout in self._layouts_for(names) if layout.is_sure), None)

    def layout_of(self, row: Row) -> Layout | None:
        """Returns the first layout that suits the row's names and what its cells hold."""
        for layout in self._layouts_for(row.fields):
            if layout.is_sure or pairs.has_its_answers(self.fields_of(row, layout)):
                return layout
        return None

    def fields_of(self, row: Row, layout: Layout) -> Fields:
        return Fields(row, layout, self.settings, self.notes, self._can_read)

    def _layouts_for(self, names: Iterable[str]) -> Iterator[Layout]:
        """Yields each layout that has a place for each role that the spec gives, and finds all its columns."""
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
                yield Layout(usual.format, columns, usual.is_sure)

    def examples(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Example]]:
        """Yields one file's examples, each with its row. The first row decides the format."""
        layout = None
        for row in rows:
            if layout is None:
                layout = self._required_layout(row)
                self._labels = LabelReader(self.task)
            fields = self.fields_of(row, layout)
            example = self._example(fields)
            if isinstance(example, Dropped):
                fields.note(example.why, example.hints)
            elif prompts.admits(example, fields):
                is_chat = self.settings.format == "chat" or fields.became_chat
                self.formats_seen.add("chat" if is_chat else layout.format)
                if not self.task.learns_from_rewards:  # whose rewards get every column
                    fields.note_unread(unread.hints_for)
                yield row, example

    def _can_read(self, row: Row, columns: dict[str, str], objective: str) -> bool:
        """Tries a hint on the row: it must be read without an error, and so must each column that is named."""
        task = OBJECTIVES[objective]
        if self.data.format not in ("auto", *FORMATS[task.rows]):
            return False
        parser = RowParser(self.data.model_copy(update={"columns": columns}), task=task)
        layout = parser.layout_of(row)
        if layout is None:
            return False
        fields = Fields(row, layout, parser.settings, parser.notes, can_read=lambda *hint: False)
        try:
            example = parser._example(fields)
        except InputError:
            return False
        present = [name for name in columns.values() if column_key(name) in fields.values]
        return isinstance(example, Dropped) or all(map(fields.is_read, present))

    def _required_layout(self, row: Row) -> Layout:
        if not self.data.header and missing_header.is_numbered(row):
            missing_header.refuse_header(row, RowParser(Data(train="unused"), task=self.task).recognises)
            if self.task.rows == "labels" and not (self.settings.named_columns or self.settings.templates):
                return missing_header.layout_by_content(row, self.notes)
        layout = self.layout_of(row)
        keys = {column_key(name) for name in row.fields}
        named = self.settings.named_columns
        lacks_named = any(role in named and named[role] not in keys for role in _NEEDED_IF_NAMED)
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
        return completions.read_completion(fields)

    def _document(self, fields: Fields) -> Example:
        if self.settings.system:
            self.notes.count("rows of plain text have no place for data.system", fields.row.place)
        text = fields.text("text")
        if transcripts.opens_with_user(text) and transcripts.whole(text):
            fields.note(_TRANSCRIPT_AS_TEXT, lambda: _how_to_read_turns(fields))
        return Document(text)

    def _chat(self, fields: Fields) -> Example:
        system = fields.system()
        cell = fields.get("messages")
        if isinstance(cell, str) and not cell.lstrip().startswith("["):
            cell = transcripts.whole(cell) or cell
        messages = fields.read_messages(cell, "messages")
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
        columns = column_hints.for_unknown_format(row.fields, self.task)
        if columns and self._can_read(row, columns, self.task.name) and not missing_header.lost_cells(row):
            return f"under data, such as\n    {column_hints.line_of(columns)}"
        return "in data.columns."

    def _refuse_other_rows(self, row: Row, kind: RowKind) -> None:
        """Stops at a row of this `kind` if the objective takes another, and names the objectives that take it."""
        if kind == self.task.rows or self.settings.named_columns:
            return
        objectives = [objective for objective in OBJECTIVES.values() if objective.rows == kind]
        layout = RowParser(Data(train="unused"), task=objectives[0]).layout_of(row)
        if layout is None or layout.format == "text" or layout.columns.get("label") in WEAK_LABELS:
            return
        message = (
            f"this row holds {_WHAT_A_ROW_HOLDS[kind]}, which objective: {self.task.name} does not take. "
            f"Write under train: objective: {_as_choice(objectives)}"
        )
        if kind == "pairs" and self.task is SFT:
            options = _chosen_alone(layout)
            hints = self.fields_of(row, layout).hint("To learn only the chosen answers", options)
            message = "\n  ".join([message, *hints])
        raise row.error(message)


def _chosen_alone(pairs_layout: Layout) -> list[dict[str, str]]:
    """Returns the `data.columns` under which `sft` may read a pair's prompt and its chosen answer."""
    columns = pairs_layout.columns
    if "chosen" not in columns:
        return []
    chosen = columns["chosen"]
    if "instruction" in columns:
        return [{"output": chosen}, {"messages": chosen}]
    if "prompt" in columns:
        return [{"prompt": columns["prompt"], "completion": chosen}, {"messages": chosen}]
    return [{"messages": chosen}, {"text": chosen}]


def _how_to_read_turns(fields: Fields) -> list[str]:
    if "text" not in fields.columns:  # a template builds it
        return []
    others = {role: name for role, name in fields.named.items() if role != "text"}
    return fields.hint("To train on the assistant's turns alone", [others | {"messages": fields.columns["text"]}])


def _as_choice(objectives: list[TrainingObjective]) -> str:
    """Returns their names as in `dpo (or orpo or reward)`."""
    usual, *others = [objective.name for objective in objectives]
    if not others:
        return usual
    return f"{usual} (or {' or '.join(others)})"


def _row_settings(
    data: Data, task: TrainingObjective, is_in_template: Callable[[str], bool] | None, takes_chats: bool
) -> RowSettings:
    templates = {}
    bare_templates = {}
    columns_by_role: dict[str, set[str]] = {}
    for role, source in (data.template or {}).items():
        templates[str(role)] = compile_template(role, source)
        columns_by_role[role] = set(map(column_key, columns_in(source)))
        if column := bare_column(source):
            bare_templates[str(role)] = column_key(column)
    return RowSettings(
        format=data.format,
        system=data.system,
        named_columns={role: column_key(name) for role, name in data.columns.items()},
        templates=templates,
        bare_templates=bare_templates,
        template_columns=set().union(*columns_by_role.values()),
        prompt_template_columns=columns_by_role.get("prompt", set()),
        is_in_template=is_in_template,
        makes_turns=takes_chats and data.format in ("auto", "chat"),
        objective=task.name,
    )
