"""Reads a few rows as a spec would, without a model, and writes examples as plain values to compare."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

from sweeper.data.notes import Notes
from sweeper.data.readers import sources
from sweeper.data.rows.examples import Conversation, Document, Labelled, Pair, Preference
from sweeper.data.rows.formats import RowParser
from sweeper.spec import load_spec
from tests.support import tiny


@dataclass
class Reading:
    examples: list
    notes: str

    @property
    def said(self):
        return [said(example) for example in self.examples]


def read(rows, objective="sft", **data):
    """`rows` is a file, or a list of rows."""
    file = rows if isinstance(rows, str) else tiny.write_jsonl("rows.jsonl", rows)
    train = {"objective": objective}
    if objective == "grpo":
        train["rewards"] = ["exact_match"]
    spec = load_spec({"model": {"name": "org/unused"}, "data": {"train": file, **data}, "train": train})
    notes = Notes()
    parser = RowParser(spec.data, notes, spec.train.task)
    files = sources.read_source(str(Path(file).absolute()), "train", parser.recognises)
    examples = [example for file_rows in files for _, example in parser.examples(file_rows)]
    return Reading(examples, "\n".join(note.describe() for note in notes.listed()))


def said(example):
    """Returns an example's texts in order. For a pair, the rejected answer follows the chosen side's."""
    if isinstance(example, Preference):
        return [*said(example.chosen), said(example.rejected)[-1]]
    if isinstance(example, Document):
        return [example.text]
    if isinstance(example, Labelled):
        return [example.text, example.label]
    if isinstance(example, Pair):
        question = example.prompt.removeprefix("### Instruction:\n").removesuffix("\n\n### Response:\n")
        return [question, example.completion, *example.other_answers]
    if isinstance(example, Conversation):
        return [*(message["content"] for message in example.messages), *example.other_answers]
    return said(example.exchange)


def write_table(rows, spell=json.dumps):
    """Writes rows as CSV under a title, with each list or mapping as `spell` prints it."""
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        file.write("Export of Monday\n\n")
        writer = csv.writer(file, delimiter=";")
        writer.writerow(name.upper() for name in rows[0])
        for row in rows:
            writer.writerow(spell(cell) if isinstance(cell, list | dict) else cell for cell in row.values())
    return "rows.csv"


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}
