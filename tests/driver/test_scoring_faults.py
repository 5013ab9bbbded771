"""Kills while answers are generated or scored, and scorers that break or change while a study runs."""

from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.api.test_metrics import SCORER, answers_of, share_of, spec_in
from tests.support import reference, tiny
from tests.support.commands import background, cli, events, wait_for, workers, write_spec

pytestmark = pytest.mark.faults

# Its first call is the try on references, and its second the untuned model's.
COUNTING = """
import time
from pathlib import Path
def share(completions, words, **columns):
    with open("calls", "a") as calls:
        calls.write("x" * (len(words) > 4))
    count = len(Path("calls").read_text()) * (len(words) > 4)
    exec(Path("mischief").read_text())
""" + SCORER.split("\n", 2)[2]
# The helper is edited right after it has scored the untuned model.
LATE_IMPORT = """
from pathlib import Path
def share(completions):
    if len(completions) <= 4:
        return [0] * len(completions)
    from helper import N
    if N == 1:
        Path("helper.py").write_text("N = 2")
    return [N] * len(completions)
"""
# Holds the ranks in the middle of generating, for as long as the file `hold` exists.
HOLDING = """
import os, sys, time
def hold(frame, event, argument):
    if event == "call" and frame.f_code.co_qualname == "RefillingBatch._extend":
        while os.path.exists(os.environ["HOLD"]):
            open(os.environ["HOLD"] + "ing", "w").close()
            time.sleep(0.02)
def once_loaded(event, arguments):
    if event == "open" and "checkpoint-" in str(arguments[0]):
        sys.setprofile(hold)
if "RANK" in os.environ:
    sys.addaudithook(once_loaded)
"""


def counting_spec(models, mischief, **resources):
    spec = spec_in(models)
    Path("checks.py").write_text(COUNTING)
    Path("mischief").write_text(mischief)
    return write_spec(spec | {"resources": spec["resources"] | resources})


def steps_trained(attempts):
    heard = [event for attempt in range(1, attempts + 1) for event in events("sweeps/tiny/trials/0", attempt)]
    return [event["examples"] for event in heard if event["type"] == "step"]


def assert_is_whole(study, attempts, factor=1):
    """No step was trained twice, and the result is that of an unbroken run."""
    trial = study.best()
    shown = study.samples()
    assert trial.attempts == attempts and steps_trained(attempts) == list(range(7, 127, 7))
    assert [point["progress"] for point in trial.history] == [0.5, 1.0]
    assert trial.history[-1]["eval_loss"] == approx(reference.trained_score(study, {}), abs=1e-4)
    said = answers_of(reference.reload(study, trial), shown)
    assert trial.value == approx(factor * sum(share_of(shown, said)) / len(said)) and not workers()


def kill_everything(driver):
    for process in [driver, *workers()]:
        process.kill()
    wait_for(lambda: not workers())


def test_a_kill_during_generation_or_scoring_loses_nothing(models, tmp_path_factory):
    spec = counting_spec(models, "if count == 3: time.sleep(600)")
    patch = tmp_path_factory.mktemp("patch")  # beside the scorer, it would count as a part of it
    (patch / "sitecustomize.py").write_text(HOLDING)
    Path("hold").touch()
    with background("run", spec, PYTHONPATH=str(patch), HOLD=str(Path("hold").absolute())) as driver:
        wait_for(Path("holding").exists)
        kill_everything(driver)
    assert steps_trained(1)[-1] == 63
    with background("run", spec) as driver:
        wait_for(lambda: Path("calls").read_text() == "xxx")
        kill_everything(driver)
    assert steps_trained(2)[-1] == 126 and list(Path("sweeps").rglob("checkpoint-18/answers.json"))
    assert_is_whole(sweeper.run(spec), attempts=3)
    assert Path("calls").read_text() == "xxxx"


def test_a_scorer_that_raises_on_two_ranks_halts_the_study_until_it_is_fixed(models):
    spec = counting_spec(models, "if count == 3: raise MemoryError('the judge is away')", **tiny.on_ranks(2))
    said = cli("run", spec, code=1).stderr
    assert "in share" in said and "the judge is away" in said and "No training is lost" in said
    assert sweeper.open_study("tiny").trial(0).state == "paused"
    Path("checks.py").write_text(SCORER.replace("[sum", "[-sum"))
    study = sweeper.resume("tiny")
    assert_is_whole(study, attempts=2, factor=-1)
    assert all(point["share"] <= 0 for point in study.best().history)


def test_a_scorer_that_is_edited_while_the_study_runs_is_never_mixed_with_the_old(models):
    edited = SCORER.replace("[sum", "[100 + sum")
    study = sweeper.run(counting_spec(models, f"if count == 2: Path('checks.py').write_text({edited!r})"))
    assert steps_trained(2) == list(range(7, 127, 7))
    assert all(point["share"] >= 100 for point in [*study.best().history, study.status()["baseline"]])


def test_a_module_that_only_real_answers_import_is_watched_while_the_study_runs(models):
    spec = spec_in(models)
    Path("checks.py").write_text(LATE_IMPORT)
    Path("helper.py").write_text("N = 1")
    study = sweeper.run(write_spec(spec))
    assert [point["share"] for point in [study.status()["baseline"], *study.best().history]] == [2, 2, 2]
    assert steps_trained(2) == list(range(7, 127, 7)) and study.best().attempts == 2
