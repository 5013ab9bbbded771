"""Rows to examples: finds which columns hold what, and builds the example."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sweeper.data.chat.tools import typed
from sweeper.data.notes import Notes
from sweeper.data.rows import column_hints, labels, pairs, prompts
from sweeper.data.rows.examples import Document, Example
from sweeper.data.rows.fields import OPTIONAL, Fields, Reading
from sweeper.data.rows.row import CHAT_COLUMNS, Row, as_text, column_key
from sweeper.errors import InputError, suggest
from sweeper.spec.objectives import OBJECTIVES, SFT, RowKind, TrainingObjective
from sweeper.spec.settings import Data

Layout = tuple[str, dict[str, str]]  # a format, and its roles' columns

# In order of preference: many chat and Alpaca datasets also carry a prompt or a rendered text column.
_KNOWN: list[Layout] = [
    *(("chat", {"messages": name}) for name in CHAT_COLUMNS[:3]),
    ("completion", {"prompt": "prompt", "completion": "completion"}),
    *(("alpaca", {"instruction": "instruction", "output": name}) for name in ("output", "response")),
    ("completion", {"prompt": "question", "completion": "answer"}),
    *(("completion", {"prompt": name, "completion": "response"}) for name in ("prompt", "question")),
    *(("completion", {"prompt": "input", "completion": name}) for name in ("output", "target")),
    ("text", {"text": "text"}),
    *(("chat", {"messages": name}) for name in CHAT_COLUMNS[3:]),
]
_ANSWERS = [
    {"chosen": chosen, "rejected": rejected}
    for chosen, rejected in (
        ("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("chosen_response", "rejected_response"),
        ("response_chosen", "response_rejected"), ("accepted", "rejected"),
    )
]  # fmt: skip
_PROMPTS: list[Layout] = [
    ("preference", {"prompt": "prompt"}),
    ("alpaca", {"instruction": "instruction"}),
    *(("preference", {"prompt": name}) for name in ("question", "input", "query", *CHAT_COLUMNS[:3], "context")),
    ("preference", {}),  # the answers' shared beginning
]
_TEXTS = [
    *({"text": first, "text_pair": second} for first, second in (
        ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"),
        ("text_a", "text_b"), ("question", "sentence"), ("question", "passage"),
    )),
    *({"text": name} for name in (
        "text", "sentence", "review", "content", "utterance", "tweet", "comment", "message", "question", "query",
        "input",
    )),
]  # fmt: skip
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")
_LAYOUTS: dict[RowKind, list[Layout]] = {
    "completions": _KNOWN,
    "pairs": [(kind, prompt | answers) for answers, (kind, prompt) in itertools.product(_ANSWERS, _PROMPTS)],
    "labels": [("classification", text | {"label": name}) for name, text in itertools.product(_LABELS, _TEXTS)],
}
_ROLES: dict[RowKind, str] = {
    "completions": "text; prompt and completion; messages; or instruction, input and output",
    "pairs": "prompt, chosen and rejected, as in columns: {prompt: question, chosen: better, rejected: worse}",
    "labels": "text, label and perhaps text_pair, as in columns: {text: body, label: team}",
}
_TEMPLATES = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    finalize=lambda value: value if (text := as_text(value)) is None else text,
)
_TEMPLATES.policies["json.dumps_function"] = lambda value, **options: json.dumps(typed(value), **options)


def columns_in(template: str) -> list[str]:
    """The columns that a `data.template` names, as variables or through `row`."""
    tree = _TEMPLATES.parse(template)
    row = nodes.Name("row", "load")
    through_row = [node.attr for node in tree.find_all(nodes.Getattr) if node.node == row]
    through_row += [getattr(node.arg, "value", "") for node in tree.find_all(nodes.Getitem) if node.node == row]
    return sorted({*jinja2.meta.find_undeclared_variables(tree), *map(str, through_row)} - {"row", ""})


class RowParser(Reading):
    def __init__(self, data: Data, notes: Notes | None = None, task: TrainingObjective = SFT) -> None:
        named: dict[str, str] = {role: column_key(name) for role, name in data.columns.items()}
        super().__init__(data.format, data.system, notes or Notes(), named, {}, set())
        self.task = task
        self.found: set[str] = set()
        for role, source in (data.template or {}).items():
            try:
                self.templates[role] = _TEMPLATES.from_string(source)
                self.variables |= set(map(column_key, columns_in(source)))
            except jinja2.TemplateSyntaxError as error:
                raise InputError(f"data.template.{role} is not valid Jinja: {error.message}") from None
        self.prompt_variables = set(map(column_key, columns_in((data.template or {}).get("prompt", ""))))

    def recognises(self, names: Sequence[str]) -> bool:
        keys = {column_key(name) for name in names}
        return bool(not self.variables or self.variables & keys) and self.match(keys) is not None

    def match(self, keys: set[str]) -> Layout | None:
        several = {
            "auto": OPTIONAL,
            "bare": OPTIONAL,
            "chat": OPTIONAL.keys() - {"text"},
            "preference": ("preference", "alpaca"),
        }
        formats = several.get(self.format, (self.format,))
        for kind, usual in _LAYOUTS[self.task.rows]:
            columns = usual | self.named
            fits = kind in formats and {*self.named, *self.templates} <= {*usual, *OPTIONAL[kind]}
            if fits and all(role in self.templates or columns[role] in keys for role in usual):
                return kind, columns
        return None

    def examples(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Example]]:
        """One file's examples. Its first row decides the format."""
        matched = None
        for row in rows:
            values = {column_key(name): value for name, value in row.fields.items()}
            if matched is None:
                matched = self.match(set(values))
                asked = {"system", "keep"} & {*self.named}
                if matched is None or any(self.named[role] not in values for role in asked):
                    raise self._unrecognised(row)
            fields = Fields(self, row, values, *matched)
            if "keep" in self.named and not fields.switch("keep"):
                self.notes.count(f"rows were dropped: their {self.named['keep']} is false", row.place)
                continue
            example = self._example(matched[0], fields)
            if isinstance(example, str):
                self.notes.count(example, row.place)
                continue
            if not prompts.admits(example, fields):
                continue
            self.found.add("chat" if self.format == "chat" or fields.became_chat else matched[0])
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
        for rows in ("pairs", "completions", "labels"):
            self._refuse_other_rows(row, rows)
        wanted = "known format" if self.format in ("auto", "bare") else f"{self.format} format"
        line = column_hints.for_unknown_format(row.fields) if self.task is SFT else None
        return row.error(
            f"no {wanted} in the columns: {shown}.\n  Say which is which "
            + (f"under data, such as\n    {line}\n" if line else "in data.columns.\n")
            + f"  The roles are {_ROLES[self.task.rows]}."
        )

    def _refuse_other_rows(self, row: Row, rows: RowKind) -> None:
        takers = [each for each in OBJECTIVES.values() if each.rows == rows]
        found = RowParser(Data(train="unused"), task=takers[0]).match({*map(column_key, row.fields)})
        if found and rows != self.task.rows and found[0] != "text" and not self.named:
            what = {"pairs": "a preference pair", "labels": "a labelled text", "completions": "one answer"}[rows]
            others = f" (or {' or '.join(each.name for each in takers[1:])})" * (len(takers) > 1)
            line = column_hints.for_unknown_format(row.fields) or "columns: {completion: chosen}"
            alone = f"\n  To learn only the chosen answers, write under data: {line}"
            raise row.error(
                f"this row holds {what}, which objective: {self.task.name} does not take. "
                f"Write under train: objective: {takers[0].name}{others}"
                + alone
                * (rows == "pairs" and self.task is SFT)
            )

    def _example(self, kind: str, fields: Fields) -> Example | str:
        """Or the note that says why the row is dropped."""
        if self.task.rows == "pairs":
            return pairs.read_pair(kind, fields)
        if kind == "classification":
            return labels.read_labelled(fields)
        if kind == "text":
            if self.system:
                self.notes.count("rows of plain text have no place for data.system", fields.row.place)
            return Document(fields.text("text"))
        if kind == "chat":
            chat = fields.chat(fields.system(), fields.conversation("messages"))
            if chat.messages and chat.messages[-1]["role"] == "user":  # as in ShareGPT's pairs
                self._refuse_other_rows(fields.row, "pairs")
            return chat
        if kind == "completion" and isinstance(fields.get("prompt"), list):
            return fields.chat(fields.system(), fields.continued_conversation())
        return fields.answered(kind, fields.text("output" if kind == "alpaca" else "completion"), trains_history=True)


def objective_for(names: Sequence[str], data: Data, is_encoder: bool) -> str:
    """The one that rows with these columns are most likely meant for."""

    def found(name: str) -> str | None:
        matched = RowParser(data, task=OBJECTIVES[name]).match({*map(column_key, names)})
        return matched and matched[0]

    if found("dpo"):
        return "reward" if is_encoder else "dpo"
    return "classification" if found("classification") and (is_encoder or found("sft") in (None, "text")) else "sft"
