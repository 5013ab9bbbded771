"""Files as people save them give the same examples as the clean file."""

import csv
import datetime
import gzip
import io
import json
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper import InputError
from sweeper.data.notes import Notes
from sweeper.data.readers import json_scanner, kinds, sources
from sweeper.data.rows import row
from sweeper.data.rows.examples import Conversation, Document, Pair
from sweeper.data.rows.formats import RowParser
from sweeper.spec.settings import Data, HubSource
from tests.support.tiny import write_jsonl

PAIRS = [
    ("Café, s'il vous plaît; £3", 'He said "no".\nTwice.'),
    *((f"as typed {text}", text) for text in ("007", "true", "1.50", "None", "N/A", "2024-01-02", "=1+1")),
    ("long", "The night bus leaves the station at ten. " * 5_000),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(source, purpose="train", **settings):
    data = Data(train="unused", **settings)
    notes = Notes()
    parser = RowParser(data, notes)
    if isinstance(source, Path):
        source = str(source)
    runs = sources.read_source(source, purpose, parser.recognises, data.encoding, notes.warn)
    examples = [example for run in runs for _, example in parser.examples(run)]
    read.notes = "\n".join(note.describe() for note in notes.listed())
    return examples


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
    "named.json": json.dumps({"version": 1, "training_examples": ROWS, "licence": {"a": []}}, indent=1).encode(),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}).encode(),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in ROWS[0]}).encode(),
    "split.json": json.dumps({"columns": list(ROWS[0]), "index": [0], "data": PAIRS}).encode(),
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


def test_folders_and_globs_are_read_in_order_of_name_and_each_file_has_its_own_format():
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
        patch.setattr(json_scanner, "CHUNK", chunk)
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
def test_every_chat_format_is_found_unnamed(row):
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
        ("a.csv", "text\né\n".encode() + b"\xe9 \n", {}, "a.csv:3: not valid UTF-8"),
        ("a.csv", "text\né\n".encode("cp1252"), {"encoding": "utf-8"}, "a.csv:2: not valid UTF-8"),
        ("a.tsv", b'prompt\tcompletion\na\t"b\nc\t12"\n', {}, "a.tsv:2: the quotation mark on this line"),
        ("a.json", b'{"prompt": ["a", "b"], "completion": ["c"]}', {}, "prompt has 2, completion has 1"),
        ("a.jsonl", b'{"prompt": ["a", "b"], "completion": ["c", "d"]}\n' * 2, {}, "each pair as its own row"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', {}, "both train and test hold rows"),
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
    Path(name).write_text(start + "a" * (row.MAX_ROW_CHARACTERS + 10))
    with pytest.raises(InputError, match="longer than 16,000,000"):
        read(name)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Którędy do źródła? Proszę skręcić w ścieżkę za łąką."),
        ("cp1251", "Люди ждали поезда на станции."),
        ("cp1252", "Une crème brûlée coûte 5 €."),
        ("cp1254", "Nasılsın? İyiyim, teşekkür ederim."),  # noqa: RUF001
        ("gb18030", "请问火车站在哪里一直往前走就到了"),
        ("utf-16", "Zwei Bären."),
    ],
)
def test_another_encoding_is_detected_and_shown(encoding, text):
    Path("rows.csv").write_text(f"text\n{text}\n", encoding=encoding)
    assert read("rows.csv") == [Document(text)]
    assert f"rows.csv was read as {encoding}, such as: {text}" in read.notes and "data.encoding" in read.notes


def test_the_first_accent_may_come_late_and_an_encoding_may_be_named():
    Path("late.txt").write_text("A plain line of text.\n" * 100_000 + "Une crème brûlée.\n", encoding="cp1252")
    assert read("late.txt")[-1] == Document("Une crème brûlée.")
    Path("dos.txt").write_text("Größe", encoding="cp850")
    assert read("dos.txt", encoding="cp850") == [Document("Größe")] and not read.notes
    Path("plain.txt").write_text("Größe \x1b[0m\x01\x02", encoding="utf-8-sig")
    assert read("plain.txt") == [Document("Größe \x1b[0m\x01\x02")] and not read.notes


@pytest.mark.parametrize(
    "text",
    [
        "A terminal switches to Japanese with \x1b$B$3$s\x1b(B and back.",
        '<meta charset="shift_jis_2004"> C:\\Users ~',
        '<meta charset="iso-8859-1"> Café',
        "%PDF-1.4 is how a café's menu begins.",
        "é",
    ],
)
def test_valid_utf8_is_read_as_utf8_whatever_it_resembles(text):
    Path("rows.txt").write_text(text, encoding="utf-8")
    assert read("rows.txt") == [Document(text)] and not read.notes


def test_a_language_that_begins_late_in_a_file_is_recognised():
    russian = "Люди ждали поезда на станции."
    Path("late.txt").write_text("A plain line of text.\n" * 15_000 + f"{russian}\n" * 2_000, encoding="cp1251")
    assert read("late.txt")[-1] == Document(russian)


@pytest.mark.parametrize(
    "lines",
    [
        ["Our method.", "Question, answer", "That is all, really.", "The end."],
        ["Question, answer", "and so it goes on.", "Nothing more."],
        ["A title", "Question, answer", "Well, well."],
        ["[[Main Page]] is a link.", "More."],
        ["[[1]] is a footnote.", "More."],
        ['["Hello," she said.]', "More."],
    ],
)
def test_prose_is_not_taken_for_a_table_or_for_json(lines):
    Path("book.txt").write_text("\n".join(lines))
    assert read("book.txt") == list(map(Document, lines))


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "validation.jsonl", "test.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/val-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"],
        ["train/a.jsonl", "dev/a.jsonl", "test/a.jsonl"],
        ["trainset.jsonl", "My_Valid.jsonl", "testset_w_refs.jsonl"],
    ],
)
def test_a_folder_of_splits_gives_the_one_that_is_asked_for(names):
    for name, text in zip(names, ("train", "eval", "test"), strict=True):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(f"set/{name}", [{"text": text}])
    for purpose in ("train", "eval", "test"):
        assert read("set", purpose) == [Document(purpose)] and "takes only" in read.notes
    assert len(read("set/**/*.jsonl")) == 3 and "several splits" in read.notes
    Path("set", names[0]).rename("set/latest.jsonl")
    with pytest.raises(InputError, match="holds several splits"):
        read("set")


def test_a_wrapper_around_the_rows_may_be_longer_than_a_row(monkeypatch):
    Path("rows.json").write_text(json.dumps({"name": "x", "items": [{"text": "a b"}] * 200}))
    monkeypatch.setattr(json_scanner, "MAX_ROW_CHARACTERS", 500)
    assert read("rows.json") == [Document("a b")] * 200 and "not read: name" in read.notes


def test_a_lone_row_that_holds_lists_is_still_one_row():
    assert read_rows({"data": ["Hi", "Hello"]}) == [Conversation(CHAT)]
    assert len(read_rows({"prompt": CHAT[:1], "completion": CHAT[1:]})) == 1
    assert read_rows({"evidence": [{"page": 1}], "text": "a"}) == [Document("a")]
    assert read_rows({"messages": [CHAT, CHAT]}) == [Conversation(CHAT)] * 2


def test_a_formula_without_a_value_and_a_cut_workbook_get_a_message():
    book = openpyxl.Workbook()
    for cells in (["prompt", "completion", "length"], ["a", "b", "=LEN(A2)"]):
        book.active.append(cells)
    book.save("helper.xlsx")
    assert read("helper.xlsx") == [Pair("a", "b")]
    book.active.append(['=A2&"?"', "c"])
    book.save("formula.xlsx")
    with pytest.raises(InputError, match=r"formula.xlsx:3: cell A3 \(prompt\) is a formula with no stored value"):
        read("formula.xlsx")
    with zipfile.ZipFile("helper.xlsx") as whole, zipfile.ZipFile("sheet.xlsx", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -150 if "sheet1" in name else None])
    Path("file.xlsx").write_bytes(Path("helper.xlsx").read_bytes()[:-300])
    for name in ("sheet.xlsx", "file.xlsx"):
        with pytest.raises(InputError, match="not a whole xlsx workbook"):
            read(name)


@pytest.mark.parametrize(
    ("names", "hint"),
    [
        (["Question_ID", "Questions", "Answers"], "{prompt: Questions, completion: Answers}"),
        (["prompt", "chosen", "rejected"], "{prompt: prompt, completion: chosen}"),
        (["Reply", "Customer message"], '{prompt: "Customer message", completion: Reply}'),
        (["id", "body"], "{text: body}"),
        (["fr", "en", "de"], None),
    ],
)
def test_the_hint_for_unknown_columns_is_right_or_absent(names, hint):
    with pytest.raises(InputError) as caught:
        read_rows(dict.fromkeys(names, "a"))
    assert f"columns: {hint}" in str(caught.value) if hint else "columns: {" not in str(caught.value)


def test_a_column_that_is_not_read_is_named_with_the_line_to_write():
    assert read_rows({"text": "Lost card", "category": "cards", "notes": ""}) == [Document("Lost card")]
    assert "the column category, which is not read" in read.notes and "notes" not in read.notes
    assert "columns: {prompt: text, completion: category}" in read.notes
    labelled = [{"messages": CHAT, "label": True}, {"messages": CHAT[::-1], "label": False}]
    assert len(read_rows(*labelled)) == 2 and "2 rows have the column label" in read.notes
    assert "columns: {keep: label}" in read.notes
    assert read_rows(*labelled, columns={"keep": "label"}) == [Conversation(CHAT)]
    assert "1 rows were dropped: their label is false" in read.notes and "not read" not in read.notes
    read_rows({"a": "1", "b c": "2", "d": "3"}, template={"text": "{{ a }} {{ row['b c'] }}"})
    assert read.notes.count("not read") == 1 and "column d," in read.notes


def test_a_context_is_put_in_the_prompt_once():
    row = {"question": "Who?", "context": "The board.", "answer": " It."}
    assert read_rows(row) == [Pair("The board.\n\nWho?", " It.")] and not read.notes
    assert read_rows(row | {"context": ["A.", "B."]})[0].prompt == "A.\n\nB.\n\nWho?"
    assert read_rows(row, format="chat")[0].messages[0]["content"] == "The board.\n\nWho?"
    assert read_rows(row, template={"prompt": "{{ question }} {{ context }}"})[0].prompt == "Who? The board."
    assert read_rows(row, columns={"prompt": "context", "completion": "answer"})[0].prompt == "The board."
    row["passage"] = row.pop("context")
    assert read_rows(row)[0].prompt == "Who?" and "columns: {input: passage}" in read.notes
    assert read_rows(row, columns={"input": "passage"})[0].prompt == "The board.\n\nWho?"


def test_naming_utf16_for_a_file_without_its_byte_order_mark_gets_a_message():
    Path("rows.txt").write_text("Plain text\n")
    with pytest.raises(InputError, match=r"rows.txt:1: not valid UTF-16.*data.encoding"):
        read("rows.txt", encoding="utf-16")


def test_one_line_in_the_table_adds_a_kind_of_file(monkeypatch):
    def read_words(file):
        for number, word in enumerate(file.path.read_text().split(), start=1):
            yield row.Row(f"{file.path}, word {number}", {"text": word})

    words = kinds.FileKind(lambda file: file.suffix == ".words", read_words, suffixes=(".words",))
    monkeypatch.setattr(kinds, "KINDS", [words, *kinds.KINDS])
    Path("folder").mkdir()
    Path("folder/a.words").write_text("red fox")
    Path("folder/b.txt").write_text("red owl")
    assert read("folder") == [Document("red"), Document("fox"), Document("red owl")]
