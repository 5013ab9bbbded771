"""Files as people save them give the same examples as the clean file."""

import csv
import datetime
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper import InputError
from sweeper.data import json_files, rows, sources
from sweeper.data.layouts import Conversation, Document, Layouts, Pair
from sweeper.spec.settings import Data, HubSource
from tests.support.tiny import write_jsonl

PAIRS = [
    ("Café, s'il vous plaît; £3", 'He said "no".\nTwice.'),
    *((f"as typed {text}", text) for text in ("007", "true", "1.50", "None", "N/A", "2024-01-02", "=1+1")),
    ("long", "word " * 40_000),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(source, **settings):
    layouts = Layouts(Data(train="unused", **settings))
    runs = sources.read_source(source if isinstance(source, HubSource) else str(source), "train", layouts.recognises)
    return [example for run in runs for _, example in layouts.examples(run)]


def read_rows(*given_rows, **settings):
    return read(write_jsonl("rows.jsonl", given_rows), **settings)


def table(header=("prompt", "completion"), pairs=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows([header, *pairs])
    return text.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "plain.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"data": ROWS}).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "lines.csv": JSONL.encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": table().encode(),
    "table.txt": table().encode(),
    "packed.csv": gzip.compress(table().encode()),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": table(delimiter=";").encode("utf-8-sig"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "markless.tsv": table(delimiter="\t").encode("utf-16-le"),
    "headers.csv": table([" Prompt ", "COMPLETION"]).encode(),
    "title.csv": ("Support tickets, March\n,\n" + table() + ",\n\n").encode(),
    "hinted.csv": ("sep=;\n" + table(delimiter=";", quoting=csv.QUOTE_ALL)).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_examples(name):
    Path(name).write_bytes(SAVED[name])
    assert read(name) == [Pair(*pair) for pair in PAIRS]


def test_parquet_saved_datasets_and_load_dataset_give_the_same_examples():
    import datasets

    Path("repository").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "repository/train.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    expected = [Pair(*pair) for pair in PAIRS]
    assert read("repository/train.parquet") == read("saved") == read("saved/train") == expected
    assert read(HubSource(hub=str(Path("repository").absolute()), split="train[:3]")) == expected[:3]


def test_a_workbook_is_read_as_it_is_displayed():
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet("Rows")
    for cells in (
        ["Export"],
        [],
        ["Question", "Answer"],
        ["a", 7],
        ["b", 1.5],
        [],
        ["c", datetime.date(2024, 1, 2)],
        ["d", "007"],
    ):
        sheet.append(cells)
    sheet["B4"].number_format, sheet["B5"].number_format = "000", "0.00"
    book.save("rows.xlsx")
    assert [pair.completion for pair in read("rows.xlsx")] == ["007", "1.50", "2024-01-02", "007"]


def test_folders_and_globs_are_read_in_order_of_name_and_each_file_has_its_own_layout():
    Path("many/deep").mkdir(parents=True)
    Path("many/README.txt").write_text("Not data.")
    Path("many/a.csv").write_text("question,answer\n1,2\n")
    write_jsonl("many/deep/b.jsonl", [{"prompt": "3", "completion": "4"}])
    assert read("many") == [Pair("1", "2"), Pair("3", "4")]
    assert read("many/**/*.jsonl") == [Pair("3", "4")]


def test_json_numbers_and_switches_are_trained_on_as_typed():
    Path("rows.jsonl").write_text(
        "".join(f'{{"prompt": "p", "completion": {raw}}}\n' for raw in ("1.50", '"007"', "true", "1e3"))
    )
    assert [pair.completion for pair in read("rows.jsonl")] == ["1.50", "007", "true", "1e3"]


def test_plain_text_is_one_example_a_line_and_a_lone_column_may_hold_commas():
    Path("book.txt").write_text("[Chapter 1]\n\nWell, well.\nText\n")
    Path("one.csv").write_text('text\nWell, well.\n"Two\nlines"\n')
    assert read("book.txt") == [Document("[Chapter 1]"), Document("Well, well."), Document("Text")]
    assert read("one.csv") == [Document("Well, well."), Document("Two\nlines")]


def test_quotation_marks_in_an_unquoted_tsv_are_text():
    Path("rows.tsv").write_text('prompt\tcompletion\n"Hi" she said\t"Bye\nnext\trow\n')
    assert read("rows.tsv") == [Pair('"Hi" she said', '"Bye'), Pair("next", "row")]


@given(
    st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=8),
    st.sampled_from([None, 1]),
    st.integers(1, 40),
)
def test_json_rows_survive_any_buffer_size(tmp_path_factory, texts, indent, chunk):
    path = tmp_path_factory.getbasetemp() / "buffered.json"
    path.write_text(json.dumps([{"text": text} for text in texts], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK", chunk)
        assert read(path) == [Document(text) for text in texts]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": "Hi"},
        {"messages": [CHAT[0] | {"content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}, CHAT[1]]},
        {"messages": json.dumps(CHAT)},
        {"messages": str(CHAT)},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"Conversations": [{"from": "User", "value": "Hi"}, {"from": "chatgpt", "value": "Hello"}]},
        {"id": "1", "data": ["Hi", "Hello"]},
        ["Hi", "Hello"],
    ],
)
def test_every_chat_layout_is_found_unnamed(row):
    assert read_rows(row, row) == [Conversation(CHAT)] * 2


def test_alpaca_rows_take_an_absent_or_null_input_and_a_history():
    short = Pair("### Instruction:\n翻译\n\n### Response:\n", "好")
    first = {"instruction": "翻译", "output": "好"}
    assert read_rows(first, first | {"input": None}, first | {"input": "ok", "history": [["a", "b"]]}) == [
        short,
        short,
        Pair(
            "### Instruction:\na\n\n### Response:\nb\n\n### Instruction:\n翻译\n\n### Input:\nok\n\n### Response:\n",
            "好",
        ),
    ]


def test_columns_templates_and_format_chat_shape_the_rows():
    row = {"Task": "Say", "Input Text": "Hi", "out": "Hello"}
    assert read_rows(row, columns={"prompt": "input text", "completion": "OUT"}, format="chat") == [Conversation(CHAT)]
    assert read_rows(row, template={"prompt": "{{ task }} {{ input_text }}\n", "completion": "{{ out }}"}) == [
        Pair("Say Hi\n", "Hello")
    ]


def test_a_cell_is_never_run_as_a_template():
    assert read_rows({"a": "{{ 1 + 1 }}"}, template={"text": "{{ a }}"}) == [Document("{{ 1 + 1 }}")]


@pytest.mark.parametrize(
    ("name", "content", "settings", "words"),
    [
        ("a.csv", b"mr,ref\n1,2\n", {}, "columns: {prompt: mr, completion: ref}"),
        ("a.csv", b"mr,ref\n1,2\n", {"columns": {"prompt": "mr", "completion": "refs"}}, "Did you mean ref?"),
        ("a.csv", b"prompt,completion\n1,2\n1,2,3\n", {}, "a.csv:3: 3 cells under a header of 2"),
        ("a.csv", b"prompt,completion\n1,2\n1\n", {}, "a.csv:3: this row has no completion"),
        ("a.csv", b'prompt,completion\n1,"2\n3,4\n', {}, "a.csv:2: a quoted cell is not closed"),
        ("a.csv", b"prompt,Prompt,completion\n1,2,3\n", {}, "two columns are named prompt"),
        ("a.csv", "text\nЛюди ждали\n".encode("cp1251"), {}, "a.csv:2: not valid UTF-8"),
        ("a.csv", "text\né\n".encode() + b"\xe9 \n", {}, "a.csv:3: not valid UTF-8"),
        ("a.txt", b"one\0two\n", {}, "it holds a NUL byte"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', {}, "a.jsonl:3: this row is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}\n', {}, "a.jsonl:2: this row has no text"),
        ("a.jsonl", b'{"text": {"a": 1}}\n', {}, "a.jsonl:1: text must be text"),
        ("a.json", b'[{"text": "a"},\n', {}, "never closed"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, {}, "nested more than 32"),
        ("a.jsonl", b'{"messages": [{"role": "usr", "content": "a"}]}', {}, "messages[0] has the unknown role 'usr'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', {}, "image_url content"),
        ("a.jsonl", b'{"a": "b"}', {"template": {"text": "{{ c }}"}}, "a.jsonl:1: data.template.text failed"),
        ("a.jsonl", b'{"a": "b"}', {"template": {"text": "{{ a.__class__.__name__ }}"}}, "unsafe"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], {}, "cannot be read"),
        ("a.parquet", b"PAR1 cut short", {}, "not a whole Parquet file"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_the_place_and_the_cause(name, content, settings, words):
    Path(name).write_bytes(content)
    with pytest.raises(InputError) as caught:
        read(name, **settings)
    assert words in str(caught.value)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")])
def test_a_row_past_the_limit_is_refused(name, start):
    Path(name).write_text(start + "a" * (rows.MAX_ROW_CHARACTERS + 10))
    with pytest.raises(InputError, match="longer than 16,000,000"):
        read(name)
