"""A stored note has no code, so each wording that code acts on must be recognised as its kind."""

import json
from pathlib import Path

import pytest

from sweeper.api.data import prepare_data
from sweeper.data.notes import Note, NoteKind
from sweeper.data.tokens import encoder, pair_encoder
from sweeper.migrations.note_kinds import kind_of
from tests.support import templates, tiny


def kinds_of(**data):
    model = {"name": str(templates.model_with("", "model")), "chat_template": "chatml"}
    notes = prepare_data({"model": model, "data": data}).read_summary().notes
    return {kind_of(note) for note in notes}


@pytest.mark.parametrize(
    "what",
    [
        encoder.NO_TARGET,
        encoder.CUT_AWAY,
        encoder.DROPPED,
        encoder.TRUNCATED,
        encoder.PROMPT_CUT,
        encoder.SPLIT,
        encoder.SHORTENED,
        pair_encoder.CUT_ALIKE,
    ],
)
def test_a_row_that_lost_anything_is_not_whole(what):
    assert kind_of(Note("eval", 1, what)) is NoteKind.NOT_WHOLE


def test_a_name_that_is_not_read_is_known_as_such_whatever_it_says():
    messages = [{"role": "user", "content": "Hi", "were dropped": 1}, {"role": "assistant", "content": "Hello"}]
    rows = tiny.write_jsonl("rows.jsonl", [{"messages": messages, "rows were split": 1}])
    assert kinds_of(train=rows, eval=rows, overlap="keep") == {NoteKind.UNREAD_COLUMN, NoteKind.UNREAD_MESSAGE_KEY}


def test_the_notes_on_files_are_told_apart():
    Path("wrapped.json").write_text(json.dumps({"version": 1, "examples": tiny.pairs(10)}))
    Path("empty.jsonl").touch()
    for folder in ("splits", "parts"):
        Path(folder).mkdir()
    for seed, name in enumerate(["splits/train", "splits/test", "parts/a", "parts/b"], start=1):
        tiny.write_jsonl(f"{name}.jsonl", tiny.pairs(5, seed=seed))
    sources = ["wrapped.json", "empty.jsonl", "splits", "splits/*.jsonl", "parts/*.jsonl"]
    assert kinds_of(train=sources, eval="parts/b.jsonl") >= {
        NoteKind.ROWS_WRAPPED,
        NoteKind.EMPTY_SOURCE,
        NoteKind.SOME_FILES_READ,
        NoteKind.SPLITS_READ_AS_ONE,
        NoteKind.HELD_OUT_FILES_SKIPPED,
    }


def test_labels_that_differ_in_case_and_an_empty_test_set_are_told_apart(models):
    labels = ["Yes", "yes", "no"]
    rows = [{"text": f"Text {number}", "label": labels[number % 3]} for number in range(30)]
    file = tiny.write_jsonl("rows.jsonl", rows)
    held_out = tiny.write_jsonl("eval.jsonl", [{"text": "Another text", "label": "no"}])
    data = {"train": file, "eval": held_out, "test": held_out}
    spec = {"model": {"name": str(models("bert"))}, "data": data, "train": {"objective": "classification"}}
    kinds = {kind_of(note) for note in prepare_data(spec).read_summary().notes}
    assert kinds >= {NoteKind.LABELS_DIFFER_IN_CASE, NoteKind.EMPTY_TEST_SET}
