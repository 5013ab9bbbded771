"""Draws studies that mix budgets, limits, variants, scorers and slow saving, and kills their processes at random.

Whatever happened, the winner is whole, within the limits, and the same wherever it is named.
"""

import itertools
import json
import random
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
from pytest import approx

import sweeper
from tests.support import reference, tiny
from tests.support.chaos import FAULTS, strike
from tests.support.commands import background, cli, cli_json, script_spec, wait_for, workers, write_spec

pytestmark = pytest.mark.faults

TRAINER_FAULTS = FAULTS // 6  # after each of these, torch must start again
STEPS = 8
# Its model is the scores that it had, and is half written for a while. `scores` is pasted above it.
SLOW_SAVER = """
import json
own, saved = Path(os.environ["SWEEPER_TRIAL_DIR"]), sweeper.checkpoint_dir() / "state"
kind = sweeper.params().get("kind", "falling")
assert kind != "broken"

def save(scored):
    text = json.dumps(scored)
    with (own / "model").open("w") as model:
        print(text[:9], end="", file=model, flush=True)
        Path("saving").touch()
        time.sleep(SAVE_SECONDS)
        print(text[9:], end="", file=model)

step, best = json.loads(saved.read_text()) if saved.exists() else (0, None)
while step < 8:
    time.sleep(0.1)
    step += 1
    scored = scores(x, kind, step)
    if best is None or scored["eval_loss"] < best["eval_loss"] or SELECT == "last":
        best = scored
        if SAVES_AT == "each best":
            save(best)
    goes_on = sweeper.report_metrics(step / 8, **scored)
    saved.with_suffix(".partial").write_text(json.dumps([step, best]))
    saved.with_suffix(".partial").replace(saved)
    if not goes_on:
        break
save(best)
"""
SCORES = """
def scores(x, kind, step):
    overfitting = 0.2 * step if kind == "overfitting" else 1
    return {"eval_loss": x + 1 / step + overfitting, "harm": step * (2 - x), "size": 1 - x}
"""
SCORER = """
def letters(completions):
    return [len(completion) for completion in completions]
"""


def scores(x, kind, step):
    names = {}
    exec(SCORES, names)
    return names["scores"](x, kind, step)


def draw_script_study(rng, name):
    """A script that saves only at its end has no weights but its last to give, so only its size is limited."""
    select, saves_at = rng.choice([("best", "each best"), ("best", "each best"), ("best", "end"), ("last", "end")])
    limits = [{}, {"size": {"max": 0.6}}]
    if saves_at == "each best":
        limits += [{"harm": {"max": 5}}, {"harm": {"max": 9}, "size": {"max": 0.8}}]
    sweep = rng.choice([{"budget": "3s"}, {"budget": "6s"}, {"budget": "12s"}, {"budget": 3}, {"trials": 5}])
    sweep |= {"select": select, "limits": rng.choice(limits), "pruner": rng.choice(["auto", "auto", "median"])}
    search = {"x": {"low": 0.0, "high": 1.0}}
    if kinds := rng.choice([(), ("falling", "overfitting"), ("broken", "falling", "overfitting")]):
        search["kind"] = {"one_of": {kind: {} for kind in kinds}}
    seconds = 0.15 if saves_at == "each best" else rng.choice([0.5, 1.5])
    body = f"SELECT, SAVES_AT, SAVE_SECONDS = {select!r}, {saves_at!r}, {seconds}\n" + SCORES + SLOW_SAVER
    sections = {"resumable": rng.random() < 0.5, "resources": {"devices": f"cpu:{rng.choice([1, 2])}"}}
    return script_spec(body, name, search=search, sweep=sweep, seed=rng.randrange(1000), **sections)


def draw_trainer_study(rng, name, model):
    """The limit on the loss rules out the later evaluations of the trials that learn fastest."""
    Path("checks.py").write_text(SCORER)
    sweep = rng.choice([{"budget": "30s"}, {"budget": "45s"}, {"budget": 2.5}])
    limits = rng.choice([{}, {"eval_loss": {"min": "-10%"}}, {"eval_loss": {"min": "-15%"}}]) | {"letters": {"min": 0}}
    sweep |= {"trials": 5, "select": "best", "pruner": "auto", "limits": limits}
    search = {"learning_rate": {"low": 1e-3, "high": 5e-3, "log": True}}
    search |= rng.choice([{}, {"model.quantization": ["nf4", "none"]}])
    spec = tiny.spec_for(
        model,
        tiny.write_jsonl("rows.jsonl", tiny.pairs(42)),
        study=name,
        seed=rng.randrange(1000),
        search=search,
        sweep=sweep,
        train={"epochs": 6},
        metrics={"letters": {"scorer": "checks.py:letters", "direction": "maximize"}},
    )
    return write_spec(spec, name)


def await_saving(rng, driver, name):
    """Every other fault comes while a script's model is half written."""
    if rng.random() < 0.5:
        time.sleep(rng.uniform(0, 1.5))
        return
    Path("saving").unlink(missing_ok=True)
    wait_for(lambda: Path("saving").exists() or driver.poll() is not None)


def await_training(rng, driver, name):
    """Most of a tiny trial's time goes on importing torch, where a fault shows little."""

    def reported():
        return sum(path.stat().st_size for path in Path("sweeps", name).glob("trials/*/*/events.jsonl"))

    for _ in range(rng.randrange(1, 12)):
        before = reported()
        wait_for(lambda before=before: reported() > before or driver.poll() is not None)


def run_with_faults(rng, spec, storage, server, await_moment, most):
    """Runs the command again after each kill, until it ends by itself. Returns the count of each fault."""
    done = Counter()
    while True:
        with background("run", spec, "--storage", storage) as driver:
            kind = None
            while done.total() < most and kind != "driver":
                await_moment(rng, driver, Path(spec).stem)
                if driver.poll() is not None:
                    break
                if kind := strike(rng, [driver], server):
                    done[kind] += 1
            code = driver.wait(300)
        said = Path("driver.log").read_text()
        Path("driver.log").unlink()
        if code == 0 or "Every complete trial" in said:
            wait_for(lambda: not workers(), seconds=30)
            return done
        assert done and (code == -9 or "database" in done or "scorer" in said), said


def drawn_studies(seed, faults, draw, await_moment, postgres_server):
    """Yields finished studies, until that many faults have been made."""
    done = Counter()
    for number in itertools.count():
        if done.total() >= faults:
            print(f"{done.total()} faults in {number} studies: {dict(done)}")
            return
        rng = random.Random(f"{seed} {number}")
        name = f"study{number}"
        spec = draw(rng, name)
        server = rng.choice([None, postgres_server])
        storage = server.new_database() if server else f"sqlite:///{Path.cwd()}/store.db"
        done += run_with_faults(rng, spec, storage, server, await_moment, min(6, faults - done.total()))
        yield sweeper.open_study(name, storage), storage


def named_winners(study, storage):
    """The winner's number in `best`, the report, Optuna's own tables and `to_optuna`."""
    cli("report", study.name, "--storage", storage, "-o", "report.html")
    page = Path("report.html").read_text()
    theirs = optuna.load_study(study_name=study.name, storage=storage.replace("postgresql:", "postgresql+psycopg:"))
    return [
        cli_json("best", study.name, "--storage", storage)["number"],
        *(trial.number for trial in study.trials() if f"Trial {trial.number} wins" in page),
        theirs.best_trial.number,
        study.to_optuna().best_trial.number,
    ]


def true_scores(trial):
    """What the script had at each step that it reached."""
    steps = range(1, round(trial.progress * STEPS) + 1)
    return [scores(trial.params["x"], trial.params.get("kind", "falling"), step) for step in steps]


def variant_of(study, trial):
    """The study as if it had only that trial's variant."""
    variant = study.record().variant(study.spec.variant_key(trial.params))
    return SimpleNamespace(spec=variant.spec, record=lambda: SimpleNamespace(variants=[variant]))


def test_no_fault_spoils_the_winner_of_a_script_that_saves_slowly(postgres_server):
    checked = Counter()
    faults = FAULTS - TRAINER_FAULTS
    for study, storage in drawn_studies("script", faults, draw_script_study, await_saving, postgres_server):
        sweep = study.spec.sweep
        able = {}  # by trial, the scores with which it may win
        for trial in study.trials():
            reached = true_scores(trial) if sweep.select == "best" else true_scores(trial)[-1:]
            within = [row for row in reached if all(row[name] <= limit.max for name, limit in sweep.limits.items())]
            if trial.state == "complete" and within:
                able[trial.number] = min(within, key=lambda row: row["eval_loss"])
                assert json.loads(Path(trial.weights, "model").read_text()) == able[trial.number], study.name
        if not able:
            assert all(1 - trial.params["x"] > sweep.limits["size"].max for trial in study.trials() if trial.history)
            assert "Every complete trial" in cli("best", study.name, "--storage", storage, code=1).stderr
            checked["no trial was within the limits"] += 1
            continue
        winner = min(able, key=lambda number: able[number]["eval_loss"])
        assert named_winners(study, storage) == [winner] * 4, study.name
        assert study.best().value == able[winner]["eval_loss"]
        checked["winners"] += 1
    print(dict(checked))
    assert checked["winners"]


def test_no_fault_spoils_the_winner_that_is_exported(models, postgres_server):
    def draw(rng, name):
        return draw_trainer_study(rng, name, models("mistral"))

    checked = Counter()
    for study, storage in drawn_studies("trainer", TRAINER_FAULTS, draw, await_training, postgres_server):
        able = {}  # by trial, its lowest loss within the limit
        for trial in study.trials():
            if trial.state != "complete":
                continue
            lowest = 0
            if limit := study.spec.sweep.limits.get("eval_loss"):
                untuned = variant_of(study, trial).record().variants[0].baseline["eval_loss"]
                lowest = untuned * (1 + float(limit.min.rstrip("%")) / 100)
            if within := [point["eval_loss"] for point in trial.history if point["eval_loss"] >= lowest]:
                able[trial.number] = min(within)
        folder = Path(f"{study.name}-model")
        if not able:
            assert "Every complete trial" in cli("export", study.name, folder, "--storage", storage, code=1).stderr
            checked["no trial was within the limits"] += 1
            continue
        winner = min(able, key=able.get)
        assert named_winners(study, storage) == [winner] * 4, study.name
        best = study.best()
        assert best.value == able[winner]
        assert reference.reloaded_score(variant_of(study, best), best) == approx(best.value, abs=1e-4)
        assert cli_json("export", study.name, folder, "--storage", storage)["trial"] == winner
        adapter = "adapter_model.safetensors"
        assert (folder / adapter).read_bytes() == Path(best.weights, adapter).read_bytes()
        checked["winners"] += 1
    print(dict(checked))
    assert checked["winners"]
