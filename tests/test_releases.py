"""What a release stored opens whole, and its studies go on with the tokens that they began with."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.api.test_export import run_card
from tests.support import reference, tiny
from tests.support.commands import ROOT, cli, cli_json

DIFFERS = "A new study would tokenise differently"


@pytest.fixture(autouse=True)
def expected():
    with tarfile.open(ROOT / "tests/releases/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text().replace("/tmp/sweeper-release", str(Path.cwd())))


def scores(trials):
    return [point["eval_loss"] for trial in trials for point in trial["history"]]


@pytest.mark.parametrize("name", ["finished", "confirmed", "paused"])
def test_a_study_says_what_it_said(expected, name):
    for then, now in zip(expected[name]["trials"], cli_json("trials", name), strict=True):
        assert then.items() <= now.items()
    then, now = expected[name]["best"], cli_json("best", name)
    assert now["loss_gain_interval"] == approx(then.pop("loss_gain_interval"))
    del then["warnings"]
    assert then.items() <= now.items()
    cli("report", name)


def test_a_paused_study_ends_as_the_release_ended_it(expected):
    said = cli("run", "paused.yaml").stdout
    assert "Trial 1 goes on from" in said and DIFFERS in said
    assert scores(cli_json("trials", "paused")) == approx(scores(expected["resumed"]["trials"]), abs=1e-4)


def test_the_tokens_stay_wherever_the_files_go_but_not_once_they_change():
    def dump(*more):
        return cli("data", "finished.yaml", "--dump", "train", *more).stdout

    own = reference.examples_of(sweeper.open_study("finished"), "train")
    assert DIFFERS in cli("run", "finished.yaml").stdout and DIFFERS in cli("resume", "finished").stdout
    assert (
        list(map(json.loads, dump().splitlines()))
        == own
        != list(map(json.loads, dump("--set", "study=b").splitlines()))
    )
    shutil.copy("chats.jsonl", "moved.jsonl")
    for _ in range(2):
        assert DIFFERS in cli("run", "finished.yaml", "--set", "data.train=moved.jsonl").stdout
    assert reference.examples_of(sweeper.open_study("finished"), "train") == own
    assert DIFFERS not in cli("run", "confirmed.yaml").stdout
    for change in ("data.max_length=60", "data.system=Hello", "data.train=pairs.jsonl"):
        assert "the data's content" in cli("run", "finished.yaml", "--set", change, code=2).stderr


def test_a_test_file_can_still_be_added():
    own = reference.examples_of(sweeper.open_study("finished"), "train")
    tiny.write_jsonl("test.jsonl", [["red", "fox"], ["old", "owl"]])
    for more in (["--set", "data.test=test.jsonl"], ["--set", "data.test=test.jsonl"], []):
        cli("run", "finished.yaml", *more)
        study = sweeper.open_study("finished")
        assert reference.examples_of(study, "train") == own
        assert not more or len(reference.examples_of(study, "test")) == 2


def test_an_old_winner_is_exported_with_the_ids_that_it_was_trained_on():
    cli("run", "finished.yaml")
    cli("export", "finished", "out")
    example = reference.examples_of(sweeper.open_study("finished"), "train")[0]
    ran = run_card("out", lambda tokenizer: tokenizer.decode(example["input_ids"]).split("\n")[1], until="output =")
    asked = ran["inputs"]["input_ids"][0].tolist()
    assert asked == example["input_ids"][: len(asked)] and example["labels"][len(asked)] != -100


def test_a_study_that_the_released_search_left_half_done_finishes(monkeypatch):
    with tarfile.open(ROOT / "tests/releases/format-1-half-done.tar.xz") as archive:
        archive.extractall("half", filter="data")
    monkeypatch.chdir("half")
    before = cli_json("trials", "half-done")
    assert len(before) == 13 and {trial["state"] for trial in before} == {"complete", "pruned", "paused"}
    status = cli_json("resume", "half-done")
    assert (status["state"], status["done"], status["budget"]) == ("finished", 24, None)
    assert cli_json("trials", "half-done")[:12] == before[:12]
    assert status["best"]["params"]["x"] == approx(0.3, abs=0.05)
