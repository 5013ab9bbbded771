"""Which rows a converted config trains and scores on. `datasets` says which they should be."""

import shutil
from pathlib import Path

import datasets
import pytest

from sweeper.api.data import prepare_data
from sweeper.errors import InputError
from sweeper.spec import load_spec
from tests.support import tiny
from tests.support.commands import cli
from tests.support.importing import (
    AXOLOTL,
    FACTORY,
    Converted,
    describe,
    refusal,
    start_offline,
    texts_of,
)


@pytest.fixture(autouse=True)
def offline(in_scratch_folder, monkeypatch):
    start_offline(monkeypatch)


def numbered(name, count):
    return [{"text": f"{name} {number}"} for number in range(count)]


def entry(path, **more):
    return {"path": path, "type": "completion"} | more


def picked_by_datasets(builder, files, split):
    rows = datasets.load_dataset(builder, data_files=files, split=split, cache_dir=str(Path("cache").absolute()))
    return [text for text in rows["text"] if text and text.strip()]


@pytest.mark.parametrize(
    ("more", "kind", "split"),
    [
        ({}, "alpaca", "test"),
        ({"reward_model": True}, "bradley_terry.chat_template", "test"),
        ({"rl": "dpo"}, "chatml.intel", "train"),
    ],
)
def test_a_test_dataset_with_no_split_has_the_one_that_axolotl_takes(more, kind, split):
    rows = [{"path": "acme/rows", "type": kind}]
    made = Converted(AXOLOTL | {"datasets": rows, "test_datasets": rows} | more)
    assert (made.data.train.split, made.data.eval.split) == ("train", split)


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize(("more", "name"), [({}, "test"), ({"split": "train"}, "train")])
def test_a_folder_gives_the_split_that_axolotl_takes(is_saved, more, name, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    splits = {split: numbered(split, 3) for split in ("train", "validation", "test")}
    if is_saved:
        tables = {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
        datasets.DatasetDict(tables).save_to_disk("rows")
    else:
        Path("rows").mkdir()
        for split, rows in splits.items():
            tiny.write_jsonl(f"rows/{split}.jsonl", rows)
    made = Converted(
        AXOLOTL | {"datasets": [entry("rows", split="validation")], "test_datasets": [entry("rows", **more)]}
    )
    assert texts_of(made.data, "eval") == [f"{name} 0", f"{name} 1", f"{name} 2"]
    assert texts_of(made.data) == ["validation 0", "validation 1", "validation 2"]


def test_a_test_file_with_no_split_is_read_whole():
    file = tiny.write_jsonl("held.jsonl", numbered("held", 3))
    made = Converted(AXOLOTL | {"datasets": [entry("acme/rows")], "test_datasets": [entry("held.jsonl")]})
    assert (made.data.eval, made.lost) == (file, set())


@pytest.mark.parametrize(
    "split",
    [
        "train[:10%]",
        "train[30%:70%]",
        "train[-7:]",
        "train[5:1000]",
        "train[:3]+train[-10%:]",
        "train[50%:60%](pct1_dropremainder)",
    ],
)
def test_a_slice_of_a_file_has_the_rows_that_datasets_picks(split):
    tiny.write_jsonl("rows.jsonl", numbered("row", 125))
    made = Converted(AXOLOTL | {"datasets": [entry("rows.jsonl", split=split)]})
    assert texts_of(made.data) == picked_by_datasets("json", "rows.jsonl", split)
    assert not made.lost


@pytest.mark.parametrize(
    ("builder", "name", "content"),
    [
        ("text", "rows.txt", "a\n\n\nb\n \nc\nd\n\ne\nf\n\n\n"),
        ("csv", "rows.csv", 'text,id\na,1\n,\n\n,\n"b\n\nb",2\nc,3\nd,4\ne,5\n,\n,\n,\n'),
        ("json", "rows.jsonl", "".join(f'{{"text": "{letter}"}}\n\n' for letter in "abcdefg")),
    ],
)
def test_empty_rows_count_in_a_slice_as_they_do_for_datasets(builder, name, content):
    Path(name).write_text(content)
    made = Converted(AXOLOTL | {"datasets": [entry(name, split="train[25%:60%]")]})
    assert texts_of(made.data) == picked_by_datasets(builder, name, "train[25%:60%]")


def test_a_title_above_the_header_does_not_move_a_slice():
    Path("rows.csv").write_text("Orders,\n,\ntext,id\n,\na,1\nb,2\nc,3\n")
    made = Converted(AXOLOTL | {"datasets": [entry("rows.csv", split="train[:3]")]})
    assert texts_of(made.data) == ["a", "b"]


@pytest.mark.parametrize("files", [["c.jsonl", "a.jsonl", "b.jsonl"], "*.jsonl"])
def test_several_files_are_sliced_as_one(files):
    for name, count in (("a", 11), ("b", 4), ("c", 20)):
        tiny.write_jsonl(f"{name}.jsonl", numbered(name, count))
    mixture = [{"path": "json", "data_files": files, "split": "train[20%:80%]"}]
    made = Converted({"model_name_or_path": "acme/base", "datasets": mixture})
    assert texts_of(made.data) == picked_by_datasets("json", files, "train[20%:80%]")


def test_a_saved_dataset_is_sliced_too():
    datasets.Dataset.from_list(numbered("row", 10)).save_to_disk("rows")
    made = Converted(AXOLOTL | {"datasets": [entry("rows", split="train[-20%:]")]})
    assert texts_of(made.data) == ["row 8", "row 9"]
    assert "ignores it for a saved dataset" in made.said


@pytest.mark.parametrize(
    ("described", "more", "texts"),
    [
        ({"file_name": "rows/a.jsonl", "split": "train[-2:]"}, {}, ["a 3", "a 4"]),
        ({"file_name": "rows/a.jsonl"}, {"max_samples": 2}, ["a 0", "a 1"]),
        ({"file_name": "rows"}, {"max_samples": 2}, ["a 0", "a 1"]),
    ],
)
def test_llama_factorys_split_and_max_samples_pick_rows(described, more, texts):
    describe(mine=described | {"columns": {"prompt": "text"}})
    Path("data/rows").mkdir()
    tiny.write_jsonl("data/rows/a.jsonl", numbered("a", 5))
    made = Converted(FACTORY | {"stage": "pt", "packing": False, "eval_dataset": "mine"} | more)
    assert (texts_of(made.data), texts_of(made.data, "eval"), made.lost) == (texts, texts, set())


def test_two_slices_of_one_file_are_tokenised_apart_wherever_the_project_is(models, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    tiny.write_jsonl("rows.jsonl", numbered("row", 50))
    config = {"datasets": [entry("rows.jsonl", split="train[:80%]")], "warmup_steps": 10}
    config["test_datasets"] = [entry("rows.jsonl", split="train[-10%:]")]
    assert Converted(AXOLOTL | {"base_model": models("mistral")} | config, folder=".").first.warmup_ratio == 10 / 40
    monkeypatch.chdir("..")
    shutil.move("project", "moved")
    summary = prepare_data("moved/sweep.yaml").summary_json()
    assert (summary["train"]["examples"], summary["eval"]["examples"]) == (40, 5)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"path": "a.jsonl", "split": "train[:ten]"}, "train[:ten] is not a slice"),
        ({"path": "a.jsonl", "split": "train[:200%]"}, "train[:200%] is not a slice"),
        ({"path": "a.jsonl", "split": "train+test"}, "names files, which hold one split"),
        ({"path": "json", "data_files": ["a.jsonl", "gone.jsonl"], "split": "train[:1]"}, "gone.jsonl here"),
    ],
)
def test_a_slice_that_cannot_be_taken_is_refused(more, said):
    tiny.write_jsonl("a.jsonl", numbered("a", 5))
    assert said in refusal(AXOLOTL | {"datasets": [{"type": "completion"} | more]})


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ({"hub": "a.jsonl", "split": "test"}, 'a.jsonl: test is not a slice .* Unknown split "test"'),
        ({"hub": "a.jsonl", "revision": "main"}, "a.jsonl is on this machine, and has no config or revision"),
    ],
)
def test_a_spec_that_asks_a_file_for_what_it_lacks_is_told_so(source, said):
    tiny.write_jsonl("a.jsonl", numbered("a", 5))
    spec = load_spec({"model": {"name": "acme/base"}, "data": {"train": source}})
    with pytest.raises(InputError, match=said):
        texts_of(spec.data)


def test_check_names_a_sliced_file_that_is_missing():
    file = Path(tiny.write_jsonl("rows.jsonl", numbered("row", 10)))
    made = Converted(AXOLOTL | {"datasets": [entry("rows.jsonl", split="train[:10%]")]}, folder=".")
    file.unlink()
    assert f"{file} does not exist" in cli("check", made.path, code=2).stderr
