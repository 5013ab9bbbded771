"""What a release stored opens whole, and its studies go on with the tokens and the values that they began with."""

import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
from pathlib import Path

import optuna
import pytest
import sqlalchemy as sql
from pytest import approx

import sweeper
from sweeper.api.data import prepare_data
from sweeper.migrations.kept_defaults import with_kept_defaults
from sweeper.migrations.to_format_2 import records
from sweeper.session.stored_spec import stored_spec
from sweeper.spec.settings import Spec
from sweeper.spec.trial import TrialSettings
from sweeper.store import leases, schema
from sweeper.store.database import Database, choose_url
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.records.study import STUDY_KEYS
from tests.support import architectures, reference, releases, tiny
from tests.support.commands import cli, cli_json
from tests.training.test_strategies import allow_cpu_fsdp

STUDIES = {"format-1": ["finished", "confirmed", "paused"], "format-1b": ["finished", "variants", "preferences"]}


@pytest.fixture(params=["sqlite", "postgres"])
def unpack(request, monkeypatch):
    def unpacked(name):
        expected = releases.unpack(name)
        if request.param == "postgres":
            url = request.getfixturevalue("postgres_server").new_database()
            releases.move_store(url)
            monkeypatch.setenv("SWEEPER_STORAGE", url)
        return expected

    return unpacked


def rows_of(table):
    with Database(choose_url(None)).engine.connect() as connection:
        return sorted(map(tuple, connection.execute(sql.select(table))), key=repr)


def assert_says(then, name):
    for before, now in zip(then["trials"], cli_json("trials", name), strict=True):
        assert before.items() <= now.items()
    if best := then.get("best"):
        now = cli_json("best", name)
        for interval in {"loss_gain_interval", "gain_interval"} & best.keys():
            assert now[interval] == approx(best[interval])
        assert {key: best[key] for key in best if key != "warnings" and "interval" not in key}.items() <= now.items()


def assert_same_scores(now, then):
    for ours, theirs in zip(now, then, strict=True):
        assert ours["state"] == theirs["state"]
        for name, value in theirs["params"].items():
            assert ours["params"][name] == (approx(value, rel=1e-3) if isinstance(value, float) else value)
        for point, expected in zip(ours["history"], theirs["history"], strict=True):
            assert point["eval_loss"] == approx(expected["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("release", STUDIES)
def test_a_study_says_what_it_said(unpack, release):
    expected = unpack(release)
    for name in STUDIES[release]:
        assert_says(expected[name], name)
        cli("report", name)
        assert len(sweeper.open_study(name).to_optuna().trials) == len(expected[name]["trials"])
        assert json.loads(Path("sweeps", name, "study.json").read_text())["format"] == 2
    assert rows_of(schema.formats) == [(2,)]


@pytest.mark.parametrize("release", STUDIES)
def test_every_key_is_written_out_with_the_old_defaults(release):
    releases.unpack(release)
    cli("studies")
    for *_, body in rows_of(schema.trials):
        assert json.loads(body).keys() == TrialRecord.fields_by_key.keys()
    for *_, body in rows_of(schema.studies):
        study = json.loads(body)
        assert study.keys() == set(STUDY_KEYS)
        assert Spec.model_validate(study["settings"]).model_dump(mode="json") == study["settings"]
        data = study["settings"]["data"]
        assert [data[name] for name in ("overlap", "max_length", "too_long", "format")] == [
            "keep",
            1024,
            "truncate",
            "bare",
        ]
        assert study["settings"]["wandb"]["answers"] is False


@pytest.mark.parametrize("release", STUDIES)
def test_a_record_that_is_read_and_written_again_says_the_same(release):
    releases.unpack(release)
    cli("studies")
    for table, kind in ((schema.studies, StudyRecord), (schema.trials, TrialRecord)):
        for *_, body in rows_of(table):
            assert json.loads(kind.loads(body).dumps()) == json.loads(body)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("release", "name"), [("format-1", "paused"), ("format-1b", "variants"), ("format-1b", "preferences")]
)
def test_a_half_done_study_ends_as_its_release_ended_it(unpack, release, name):
    resumed = unpack(release)["resumed"]
    said = cli("run", f"{name}.yaml").stdout
    assert "goes on from" in said and "starts over" not in said and "keeps the defaults that it began with" in said
    assert_same_scores(cli_json("trials", name), resumed.get(name, resumed)["trials"])
    assert all(trial.state.is_finished() for trial in sweeper.open_study(name).to_optuna().trials)


@pytest.mark.recipes
@pytest.mark.parametrize(("release", "strategy"), [("format-1", "fsdp"), ("format-1b", "fsdp"), ("format-1b", "zero3")])
def test_a_sharded_trial_goes_on_from_its_releases_checkpoint(monkeypatch, release, strategy):
    expected = releases.unpack(f"{release}-sharded")[strategy]
    if strategy == "fsdp":
        allow_cpu_fsdp(monkeypatch)
    said = cli("run", f"{strategy}.yaml").stdout
    assert "goes on from" in said and "starts over" not in said
    assert_same_scores(cli_json("trials", strategy), expected)


def test_a_study_gains_the_warnings_that_its_release_left_beside_the_tokens(unpack):
    unpack("format-1b")
    cli("studies")
    shutil.rmtree("sweeps/finished/tokens")
    said = cli("best", "finished").stdout
    assert "data.train: 1 rows were truncated" in said and "12 eval examples share their prompt" in said
    assert "6 training examples are held out" in cli("best", "variants").stdout


@pytest.mark.parametrize("opener", ["model", "prompt"])
def test_stored_reasoning_that_never_closed_is_scored_again_as_no_answer(opener):
    releases.unpack("format-1b")
    with sqlite3.connect("sweeps/sweeper.db") as connection:
        (uid,) = connection.execute("SELECT uid FROM sweeper_studies WHERE name = 'finished'").fetchone()
        questions = f"study = '{uid}' AND number = -2"
        rows = connection.execute(
            f"SELECT body ->> 'reference' FROM sweeper_points WHERE {questions} ORDER BY sequence"
        )
        answers = [text.strip() if opener == "prompt" else f"<think>{text}" for (text,) in rows]
        if opener == "prompt":
            opened = "json_set(body, '$.prompt', (body ->> 'prompt') || '<think>')"
            connection.execute(f"UPDATE sweeper_points SET body = {opened} WHERE {questions}")
        changed = "json_set(example_losses, '$.answers', json(?), '$.cut', json(?))"
        connection.execute(
            f"UPDATE sweeper_points SET example_losses = {changed}"
            " WHERE study = ? AND number = 0 AND example_losses IS NOT NULL",
            (json.dumps(answers), json.dumps(list(range(len(answers)))), uid),
        )
    before = [trial["metrics"]["token_f1"] for trial in cli_json("trials", "finished")]
    after = [trial["metrics"]["token_f1"] for trial in cli_json("score", "finished")["trials"]]
    assert before[0] > 0 and after == [0, approx(before[1])]


def test_optuna_is_told_of_an_old_studys_limits():
    then = releases.unpack("format-1b")["finished"]
    within = max(then["trials"], key=lambda trial: trial["eval_loss"])
    with sqlite3.connect("sweeps/sweeper.db") as connection:
        limits = json.dumps({"eval_loss": {"min": within["eval_loss"], "max": None}})
        changed = "json_set(body, '$.settings.sweep.limits', json(?))"
        connection.execute(f"UPDATE sweeper_studies SET body = {changed} WHERE name = 'finished'", (limits,))
    assert cli_json("best", "finished")["number"] == within["number"] != then["best"]["number"]
    theirs = optuna.load_study(study_name="finished", storage="sqlite:///sweeps/sweeper.db")
    assert theirs.best_trial.number == within["number"]


def test_a_stored_confirmation_claims_no_more_than_its_seeds_show():
    releases.unpack("format-1")
    wide = "'$.confirmation.finalists[1].scores', json('[5.5, 6.5]'), '$.confirmation.finalists[1].interval'"
    with sqlite3.connect("sweeps/sweeper.db") as connection:
        changed = f"json_set(body, {wide}, json('[-0.353, 12.353]'))"
        connection.execute(f"UPDATE sweeper_studies SET body = {changed} WHERE name = 'confirmed'")
    said = cli("best", "confirmed").stdout
    assert "-0.35" not in said and "2 seeds are too few to tell it from trial 0" in said


def test_a_study_goes_on_with_the_old_defaults_and_a_new_one_gets_todays():
    releases.unpack("format-1b")
    own = prepare_data("finished.yaml").summary_json()
    assert (own["format"], own["train"]["examples"], own["train"]["longest"], own["overlap"]) == (
        "completion",
        53,
        1024,
        12,
    )
    assert (
        len(list(Path("sweeps/finished/tokens").glob("*/"))) == 2
    )  # its own and its loss set's: nothing was made again
    new = prepare_data("finished.yaml", ["study=new"]).summary_json()
    assert (new["format"], new["train"]["examples"], new["overlap"]) == ("chat", 37, 0) and new["train"][
        "longest"
    ] > 1100
    for change in ("data.overlap=drop", "data.max_length=2000", "data.format=chat"):
        assert "the data's content" in cli("run", "finished.yaml", "--set", change, code=2).stderr


@pytest.mark.integration
def test_a_finished_study_keeps_its_scores_and_gains_one_on_its_test_set():
    expected = releases.unpack("format-1b")["finished"]
    said = cli("run", "finished.yaml").stdout
    assert "stored evaluations" not in said and "left empty" not in said
    assert_says(expected, "finished")
    assert cli_json("best", "finished")["test"]["examples"] == 12


def test_a_value_that_an_old_spec_wrote_out_is_not_taken_for_a_default():
    releases.unpack("format-1b")
    with sqlite3.connect("sweeps/sweeper.db") as connection:
        connection.execute("UPDATE sweeper_studies SET body = json_set(body, '$.settings.data.overlap', 'drop')")
    record = sweeper.open_study("preferences").record()
    spec = with_kept_defaults(stored_spec(record, None, ["sweep.keep_top=1"])[0], record)
    assert (spec.data.overlap, spec.data.test, spec.train.learning_rate) == ("drop", None, 2e-5)


def test_the_tokens_stay_wherever_the_files_go_but_not_once_they_change():
    def dump(*more):
        return list(map(json.loads, cli("data", "finished.yaml", "--dump", "train", *more).stdout.splitlines()))

    releases.unpack("format-1")
    own = reference.examples_of(sweeper.open_study("finished"), "train")
    cli("run", "finished.yaml")
    cli("resume", "finished")
    assert len(list(Path("sweeps/finished/tokens").glob("*/"))) == 1  # nothing was tokenised again
    assert dump() == own != dump("--set", "study=b")
    shutil.copy("chats.jsonl", "moved.jsonl")
    for _ in range(2):
        cli("run", "finished.yaml", "--set", "data.train=moved.jsonl")
    assert reference.examples_of(sweeper.open_study("finished"), "train") == own
    for change in ("data.max_length=60", "data.system=Hello", "data.train=pairs.jsonl"):
        assert "the data's content" in cli("run", "finished.yaml", "--set", change, code=2).stderr


def test_a_test_file_can_still_be_added():
    releases.unpack("format-1")
    own = reference.examples_of(sweeper.open_study("finished"), "train")
    cli("clean", "finished", "--keep-top", "0", "--yes")  # so that there is no winner to score
    tiny.write_jsonl("test.jsonl", [["red", "fox"], ["old", "owl"]])
    for more in (["--set", "data.test=test.jsonl"], ["--set", "data.test=test.jsonl"], []):
        cli("run", "finished.yaml", *more)
        study = sweeper.open_study("finished")
        assert reference.examples_of(study, "train") == own
        assert not more or len(reference.examples_of(study, "test")) == 2


def test_an_old_winner_is_exported_with_the_ids_that_it_was_trained_on():
    from tests.api.test_export import run_card

    releases.unpack("format-1")
    cli("run", "finished.yaml")
    cli("export", "finished", "out")
    example = reference.examples_of(sweeper.open_study("finished"), "train")[0]
    ran = run_card("out", lambda tokenizer: tokenizer.decode(example["input_ids"]).split("\n")[1], until="output =")
    asked = ran["inputs"]["input_ids"][0].tolist()
    assert asked == example["input_ids"][: len(asked)] and example["labels"][len(asked)] != -100


def test_a_study_that_the_released_search_left_half_done_finishes():
    releases.unpack("format-1-half-done")
    before = cli_json("trials", "half-done")
    assert len(before) == 13 and {trial["state"] for trial in before} == {"complete", "pruned", "paused"}
    status = cli_json("resume", "half-done")
    assert (status["state"], status["done"], status["budget"]) == ("finished", 24, None)
    assert cli_json("trials", "half-done")[:12] == before[:12]
    assert status["best"]["params"]["x"] == approx(0.3, abs=0.05)


def is_killed_at(call, owner, names):
    """Opens every study in a child process, which is killed just before that call of one of the functions."""

    def open_all():
        calls = []

        def counted(function):
            def dying(*arguments):
                calls.append(function)
                if len(calls) == call:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)

            return dying

        for name in names:
            setattr(owner, name, counted(getattr(owner, name)))
        cli("studies")

    child = multiprocessing.get_context("fork").Process(target=open_all)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def test_a_store_whose_migration_is_killed_is_as_it_was(unpack):
    expected = unpack("format-1b")
    before = [rows_of(table) for table in schema.metadata.sorted_tables]
    assert is_killed_at(4, records, ["_trial"])
    assert [rows_of(table) for table in schema.metadata.sorted_tables] == before
    for name in STUDIES["format-1b"]:
        assert_says(expected[name], name)


@pytest.mark.parametrize("release", STUDIES)
def test_a_folder_whose_migration_is_killed_at_any_point_ends_as_one_that_was_not(release):
    def stored():
        files = (path for path in Path("sweeps").glob("*/**/*") if path.is_file() and not path.name.startswith("."))
        return {path: path.read_bytes() for path in files}, [row[-1] for row in rows_of(schema.trials)]

    releases.unpack(release)
    cli("studies")
    undisturbed, kills = stored(), 0
    shutil.rmtree("sweeps")
    releases.unpack(release)
    while is_killed_at(2 + kills // 20, Path, ["replace", "rename"]):  # so each run gets one file further
        kills += 1
    assert kills > 5 and stored() == undisturbed


def test_the_best_weights_that_only_an_old_checkpoint_names_are_kept():
    """Whether or not the driver lived to store that checkpoint."""
    releases.unpack("format-1")
    attempt = Path("sweeps/paused/trials/1/attempt-1")
    (state,) = attempt.glob("checkpoint-*/sweeper.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"best_weights": "attempt-1/weights-60"}))
    shutil.copytree("sweeps/paused/trials/0/weights", attempt / "weights-60")
    with sqlite3.connect("sweeps/sweeper.db") as connection:
        running = "json_set(body, '$.state', 'running', '$.events_read', 0)"
        connection.execute(f"UPDATE sweeper_trials SET state = 'running', body = {running} WHERE state = 'paused'")
    cli("clean", "paused")
    assert (attempt / "weights-60").exists()
    events = map(json.loads, (attempt / "events.jsonl").read_text().splitlines())
    assert [event["weights"] for event in events if event["type"] == "checkpoint"] == ["attempt-1/weights-60"]


def test_a_trial_of_format_1_goes_on_training_the_modules_that_text_never_reaches():
    import transformers

    from sweeper.training.modeling import adapters
    from sweeper.training.state import TrialState

    releases.unpack("format-1")
    settings = TrialSettings.of(sweeper.open_study("paused").spec, {})
    (checkpoint,) = Path("sweeps/paused/trials/1/attempt-1").glob("checkpoint-*")

    def trains_vision(frozen):
        base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        frozen = adapters.frozen_modules(base, settings) if frozen is None else frozen
        tuned = adapters.make_trainable(base, settings, [], None, frozen)
        return any("vision" in name for name, weight in tuned.named_parameters() if weight.requires_grad)

    folder = architectures.build("gemma3", Path("gemma"))
    assert trains_vision(TrialState.load(checkpoint).frozen_modules) and not trains_vision(TrialState().frozen_modules)


def test_a_store_is_not_migrated_under_an_earlier_releases_driver():
    releases.unpack("format-1b")
    driver = leases.this_driver(None)
    driver.expires = 1e12
    with sqlite3.connect("sweeps/sweeper.db") as connection:
        connection.execute("INSERT INTO sweeper_drivers VALUES ('a', 'b', ?)", [driver.dumps()])
    assert "An earlier release of sweeper is running" in cli("trials", "finished", code=2).stderr
    assert rows_of(schema.formats) == [(1,)]


@pytest.mark.integration
def test_eval_knows_the_chats_that_format_1_trained_on_and_final_takes_them_all():
    releases.unpack("format-1")  # it trained on a turn that is masked today, so its prompts end elsewhere
    result = cli_json("eval", "finished", "--data", "chats.jsonl")
    assert (result["examples"], result["left_out"]) == (12, 28)
    assert cli_json("final", "finished", "out", "--set", "resources.devices=cpu")["examples"] == 40
