"""A typed table, in memory or in a file, is trained on the text that its owner sees."""

import datetime
import decimal
import json
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from sweeper import InputError
from sweeper.data.rows.examples import Pair
from sweeper.spec import load_spec
from tests.data.test_readers import read

ASKED = ["a", "b", "c"]
FLOATS = np.array([0.1, np.nan, 2.7], np.float32)
NOT_UTF8 = b"\xff\xd8\xff"


def files_of(**tables):
    return load_spec({"model": {"name": "some/model"}, "data": tables}).data


def answers(table, **settings):
    source = table if isinstance(table, str) else files_of(train=table).train
    return [example.completion for example in read(source, **settings)]


def frame(completions):
    return pandas.DataFrame({"prompt": ASKED, "completion": completions})


def dicts(completions):
    return [{"prompt": prompt, "completion": answer} for prompt, answer in zip(ASKED, completions, strict=True)]


def arrow_table(completions):
    return pyarrow.table({"prompt": ASKED, "completion": completions})


def dataset(completions):
    return datasets.Dataset(arrow_table(completions))


def parquet(completions):
    pyarrow.parquet.write_table(arrow_table(completions), "rows.parquet")
    return "rows.parquet"


def saved_dataset(completions):
    dataset(completions).save_to_disk("saved")
    return "saved"


def arrow_frame(completions):
    return arrow_table(completions).to_pandas(types_mapper=pandas.ArrowDtype)


def stream(completions):
    return dataset(completions).to_iterable_dataset()


ARROW = [dataset, stream, arrow_table, arrow_frame, parquet, saved_dataset]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([1, None, 30], ["1", "", "30"]),
        ([1.0, 2.0, 3.0], ["1.0", "2.0", "3.0"]),
        ([1.0, None, 2.5], ["1.0", "", "2.5"]),
        ([1.0, None, np.inf], ["1.0", "", "inf"]),
        (pandas.array([1, None, 2], "Float64"), ["1.0", "", "2.0"]),
        (pandas.array([2**60 + 1, None, 2], "Int64"), ["1152921504606846977", "", "2"]),
        (FLOATS, ["0.1", "", "2.7"]),
        (FLOATS.astype(np.float16), ["0.1", "", "2.7"]),
        (pandas.array(FLOATS, "Float32"), ["0.1", "", "2.7"]),
        (pandas.Categorical(FLOATS), ["0.1", "", "2.7"]),
        (pandas.Categorical([1, None, 2]), ["1", "", "2"]),
        ([b"hi", None, "é".encode()], ["hi", "", "é"]),
        (pandas.to_datetime(["2024-01-02", None, "2024-03-04"]), ["2024-01-02", "", "2024-03-04"]),
    ],
)
def test_a_dataframes_column_gives_the_text_that_was_put_in(column, expected):
    assert answers(frame(column)) == expected


def test_slices_of_one_dataframe_write_an_answer_alike():
    for column, expected in (([1, None, 3], ["1", "", "3"]), ([1, None, 2.5], ["1.0", "", "2.5"])):
        files = files_of(train=frame(column)[:2], eval=frame(column)[2:])
        assert answers(files.train) + answers(files.eval) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.1), "0.1"),
        (np.array(0.1, np.float32), "0.1"),
        (np.int8(7), "7"),
        (np.bytes_(b"hi"), "hi"),
        (bytearray(b"hi"), "hi"),
        (np.datetime64("2024-01-02T03:04:05.000000006"), "2024-01-02T03:04:05.000000006"),
        (np.timedelta64(3, "D"), "3 days"),
        (datetime.date(2024, 1, 2), "2024-01-02"),
        (decimal.Decimal("1.50"), "1.50"),
        *((missing, "") for missing in (float("nan"), pandas.NA, pandas.NaT, np.datetime64("NaT", "s"))),
    ],
)
def test_a_value_in_a_list_of_dicts_gives_the_text_that_it_prints(value, expected):
    assert answers(dicts(["007", value, 1])) == ["007", expected, "1"]


@pytest.mark.parametrize("holder", ARROW)
def test_an_arrow_column_gives_the_same_text_wherever_it_is_held(holder):
    assert answers(holder(pyarrow.array(FLOATS))) == ["0.1", "", "2.7"]
    assert answers(holder(pyarrow.array(FLOATS.astype(np.float16)))) == ["0.1", "", "2.7"]
    assert answers(holder(pyarrow.array([2**60 + 1, None, 2]))) == ["1152921504606846977", "", "2"]
    assert answers(holder(pyarrow.array([b"hi", None, "é".encode()]))) == ["hi", "", "é"]


def test_a_datasets_format_changes_no_value_but_its_transform_does():
    exact = dataset([0.123456789012, 1.5, None])
    for name in ("numpy", "pandas"):
        assert answers(exact.with_format(name)) == ["0.123456789012", "1.5", ""]
    shouting = exact.with_transform(lambda batch: batch | {"completion": [text.upper() for text in batch["prompt"]]})
    assert answers(shouting) == ["A", "B", "C"]


def test_a_workbook_keeps_integers_beside_empty_cells():
    frame([1, None, 30]).to_excel("rows.xlsx", index=False)
    assert answers("rows.xlsx") == ["1", "", "30"]


@pytest.mark.parametrize("holder", [frame, dicts, *ARROW])
def test_nested_values_print_as_they_were_given(holder):
    column = [{"sizes": np.array([0.1, 2], np.float32), "count": np.int64(3), "name": b"hi"}] * 3
    table = holder(pyarrow.array(column) if holder in ARROW else column)
    printed = answers(table, template={"completion": "{{ completion.sizes }} {{ completion | tojson }}"})
    assert printed == ['[0.1, 2.0] {"count": 3, "name": "hi", "sizes": [0.1, 2.0]}'] * 3


def test_a_dataset_in_memory_gains_no_argument_from_another_rows_call():
    def chat(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "rain", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "Rain?"}, call]}

    given = [{"city": "Oslo"}, {"days": 2}]
    table = datasets.Dataset(pyarrow.Table.from_pylist([chat(arguments) for arguments in given]))
    chats = read(files_of(train=table).train)
    assert [chat.messages[1]["tool_calls"][0]["function"]["arguments"] for chat in chats] == given


@pytest.mark.parametrize("holder", [frame, dicts, *ARROW])
@pytest.mark.parametrize("settings", [{}, {"template": {"completion": "{{ completion | trim }}"}}])
def test_bytes_that_are_no_text_are_refused_with_their_row_and_column(holder, settings):
    with pytest.raises(InputError, match=r"(:|row )2: completion holds bytes that are not UTF-8"):
        answers(holder([b"hi", NOT_UTF8, b"ho"]), **settings)


@pytest.mark.parametrize(("value", "kind"), [({"x", "y"}, "set"), (object(), "object"), ([{"a": len}], "builtin")])
def test_an_object_with_no_text_is_refused_only_where_it_is_read(value, kind):
    with pytest.raises(InputError, match=f":3: completion holds a value of type {kind}"):
        answers(dicts(["x", "y", value]))
    with pytest.raises(InputError, match=f":1: context holds a value of type {kind}"):
        answers([{"context": value, "prompt": "a", "completion": "b"}])
    unread = files_of(train=[{"prompt": "a", "completion": "b", "tags": value, "image": NOT_UTF8}])
    assert read(unread.train) == [Pair("a", "b")]
    assert "the column tags, which is not read" in read.notes


def test_a_row_that_holds_itself_is_refused():
    row = {"prompt": "a"}
    row["completion"] = row
    with pytest.raises(InputError, match=r"Row 1 .* holds itself"):
        files_of(train=[row])


def test_plain_rows_are_written_as_the_json_that_a_study_began_with():
    """A study knows its rows by the bytes of this file."""
    rows = [{"prompt": "é", "completion": "007", "id": 1, "score": 0.5, "keep": True, "tags": ["a"], "note": None}]
    rows.append(rows[0] | {"note": "b"})
    for table in (rows, pandas.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert Path(files_of(train=table).train).read_text() == "".join(json.dumps(row) + "\n" for row in rows)
