"""No answer is trained on without its prompt, and no study is run without an eval set."""

import re
from pathlib import Path

import pandas
import pytest
from ruamel.yaml import YAML

import sweeper
from sweeper import InputError
from sweeper.api.data import prepare_data
from sweeper.data.rows.examples import Pair
from sweeper.session.studies import open_for_run
from sweeper.spec import load_spec
from sweeper.store.database import Database, choose_url
from tests.data.test_defaults import TEMPLATE, model, notes, prepared_from, sizes, texts
from tests.data.test_readers import read, read_rows
from tests.support import releases, tiny
from tests.support.commands import cli, write_spec

DROPPED = "1 rows were dropped: they have an answer with no prompt"
REFUSED = "data.eval cannot be null. Trials are ranked on rows that they did not train on"


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def listed(text):
    return [user(text)] if text else text


ROWS = {
    "completion": lambda asked, said: {"prompt": asked, "completion": said},
    "context": lambda asked, said: {"system": "Be brief.", "context": "A fox.", "question": asked, "answer": said},
    "alpaca": lambda asked, said: {"instruction": asked, "input": None, "output": said},
    "history": lambda asked, said: {"history": [[asked, said]], "instruction": said, "output": "yes"},
    "chat": lambda asked, said: {"messages": [user(asked), bot(said)]},
    "strings": lambda asked, said: {"messages": [asked, said]},
    "later turn": lambda asked, said: {"messages": [user(said), bot("yes"), user(asked), bot(said)]},
    "turns": lambda asked, said: {"prompt": listed(asked) or [], "completion": [bot(said)]},
    "template": lambda asked, said: {"article": asked, "completion": said},
    "pair": lambda asked, said: {"prompt": asked, "chosen": said, "rejected": "no"},
    "alpaca pair": lambda asked, said: {"instruction": asked, "chosen": said, "rejected": "no"},
    "pair of turns": lambda asked, said: {"prompt": listed(asked), "chosen": [bot(said)], "rejected": [bot("no")]},
}


@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["bare", "in a chat template"])
@pytest.mark.parametrize("kind", ROWS)
def test_a_row_whose_prompt_is_null_is_dropped_and_counted(kind, template):
    rows = [ROWS[kind](f"red {number} ", f"fox {number}") for number in range(10)]
    rows.insert(3, ROWS[kind](None, "owl"))
    data = {"template": {"prompt": "Summarise: {{ article }}"}} if kind == "template" else {}
    prepared = prepared_from(rows, model(template), {"objective": "dpo"} if "pair" in kind else None, **data)
    assert f"data.train: {DROPPED} (first: {Path('rows.jsonl').absolute()}:4)" in notes(prepared)
    assert sum(sizes(prepared)) == 10
    assert "owl" not in "".join(texts(prepared, "train") + texts(prepared, "eval"))


@pytest.mark.parametrize("name", ["csv", "json", "parquet", "xlsx"])
def test_a_missing_prompt_is_dropped_from_any_kind_of_file(name):
    frame = pandas.DataFrame({"prompt": ["a", None, "0"], "completion": ["b", "c", "d"]})
    getattr(frame, "to_excel" if name == "xlsx" else f"to_{name}")(f"rows.{name}")
    assert read(f"rows.{name}") == [Pair("a", "b"), Pair("0", "d")]
    assert DROPPED in read.notes


@pytest.mark.parametrize("kind", ["completion", "alpaca", "history", "chat", "strings", "later turn"])
def test_a_prompt_that_is_written_empty_is_kept_and_counted(kind):
    assert len(read_rows(ROWS[kind]("red", "fox"), ROWS[kind]("", "owl"))) == 2
    assert re.search(r"1 rows have an empty prompt, .*rows.jsonl:2", read.notes)


def test_a_row_that_asks_in_another_way_is_kept():
    result = {"role": "tool", "content": ""}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "rain", "arguments": {}}}]}
    chats = [
        [bot("Hello."), user("Hi"), bot("Yes?")],
        [{"role": "system", "content": "Tell a joke."}, bot("No.")],
        [user("Hi"), bot("Hello."), user(None)],
        [user("Hi"), user(None), bot("Hello.")],
        [user("Rain?"), call, result, bot("None.")],
    ]
    assert len(read_rows(*({"messages": chat} for chat in chats))) == len(chats)
    assert "prompt" not in read.notes
    assert len(read_rows({"instruction": None, "input": "2 + 2", "output": "4"})) == 1
    assert read_rows({"prompt": 0, "completion": "b"}) == [Pair("0", "b")]
    assert read_rows({"a": None, "b": 0, "completion": "c"}, template={"prompt": "{{ a }}{{ b }}"}) == [Pair("0", "c")]
    assert read_rows({"completion": "c"}, template={"prompt": "Joke: "}) == [Pair("Joke: ", "c")]


def test_answers_alone_are_refused_with_a_fix_that_works():
    rows = [{"prompt": None, "completion": f"fox {number}"} for number in range(10)]
    with pytest.raises(InputError, match=r"(?s)Nothing is left .* no prompt .* columns: \{text: completion\}"):
        prepared_from(rows)
    assert sum(sizes(prepared_from(rows, columns={"text": "completion"}))) == 10


def spec_with(**data):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(20))
    return {"study": "new", "model": {"name": model()}, "data": {"train": rows, **data}}


@pytest.mark.parametrize("command", ["check", "data", "run"])
def test_no_eval_set_is_refused_with_the_reason(command):
    said = cli(command, write_spec(spec_with(eval=None)), code=2).stderr
    assert re.search(rf"spec.yaml:\d+: {REFUSED}", said)
    assert f"--set data.eval: {REFUSED}" in cli(command, write_spec(spec_with()), "--set", "data.eval=", code=2).stderr


@pytest.mark.parametrize("search", [{}, {"data.system": ["Be brief.", "Be kind."]}])
def test_no_eval_set_is_refused_where_the_studys_folder_exists(search):
    prepare_data(spec_with())
    for command in ("data", "run"):
        assert REFUSED in cli(command, write_spec(spec_with(eval=None) | {"search": search}), code=2).stderr


@pytest.mark.parametrize("name", ["preferences", "variants"])
def test_an_earlier_releases_study_goes_on_with_the_tenth_that_null_held_out(name):
    """That release stored the same for a null as for a spec without `eval`."""
    releases.unpack("format-1b")
    began_with = set(Path("sweeps", name, "tokens").glob("*/"))
    file = Path(f"{name}.yaml")
    spec = YAML(typ="safe").load(file)
    spec["data"]["eval"] = None
    write_spec(spec, name)
    cli("check", file)
    cli("trials", file)
    assert prepare_data(file).path.resolve() in {path.resolve() for path in began_with}
    open_for_run(load_spec(file), Path.cwd(), Database(choose_url(None)), None, print)  # `run`, up to its first trial
    assert sweeper.open_study(name).spec.data.eval == 0.1
    assert set(Path("sweeps", name, "tokens").glob("*/")) == began_with
    assert REFUSED in cli("run", file, "--set", "study=another", code=2).stderr
    assert REFUSED in cli("plan", file, code=2).stderr  # it does not open the store
