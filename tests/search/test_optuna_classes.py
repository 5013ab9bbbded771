"""Optuna's samplers and pruners, and users' own, named by class."""

import sys
from pathlib import Path

import optuna
import pytest

import sweeper
from sweeper.search import compat
from sweeper.search.pruning import steps_of
from sweeper.search.ranking import RankedTrial
from tests.support.commands import BOWL, GATED, background, cli, script_spec, trials, wait_for
from tests.support.search import UNIT, prune_reason, simulate, spec_of, with_curve

OWN = """
import optuna

class Counting(optuna.samplers.RandomSampler):
    def __init__(self, stride):
        super().__init__()
        self.stride, self.count = stride, 0

    def sample_independent(self, study, trial, name, distribution):
        self.count += 1
        return self.count * self.stride

class Above(optuna.pruners.BasePruner):
    def __init__(self, limit):
        self.limit = limit

    def prune(self, study, trial):
        return trial.last_step == 2 and trial.params["x"] > self.limit
"""


def by_class(name, **args):
    return {"class": f"optuna.{'samplers' if 'Sampler' in name else 'pruners'}.{name}", "args": args}


def test_a_users_own_classes_run_from_the_specs_folder_and_repeat_no_point_after_a_resume(monkeypatch):
    Path("own_search.py").write_text(OWN)
    sampler = {"class": "own_search.Counting", "args": {"stride": 0.125}}
    pruner = {"class": "own_search.py:Above", "args": {"limit": 0.3}}
    spec = Path(script_spec(sweep={"trials": 2, "sampler": sampler, "pruner": pruner})).absolute()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("run", spec)
    cli("resume", "demo", "--trials", 4)
    assert [(trial.params["x"], trial.progress) for trial in trials()] == [
        (0.125, 1),
        (0.25, 1),
        (0.375, 0.25),
        (0.5, 0.25),
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"sampler": {"class": "optuna.samplers.Nope"}}, "optuna.samplers.Nope cannot be imported"),
        ({"sampler": {"class": "nowhere.py:Mine"}}, "No module named 'nowhere'"),
        ({"sampler": by_class("TPESampler", n_startups=3)}, "unexpected keyword argument 'n_startups'"),
        ({"sampler": by_class("MedianPruner")}, "not a subclass of optuna.samplers.BaseSampler"),
        ({"pruner": by_class("PercentilePruner", percentile=200)}, "cannot be built with these args"),
        ({"pruner": by_class("MedianPruner") | {"n_startup_trials": 1}}, "n_startup_trials belongs under args"),
        ({"pruner": "hyperbnad"}, "Did you mean hyperband?"),
        ({"budget": 0.5}, "at least 1, or device time such as 12h"),
        ({"budget": "a night"}, "at least 1, or device time such as 12h"),
        ({"learn_from": "old", "sampler": "tpe"}, "learn_from guides only auto"),
    ],
)
def test_check_refuses_what_cannot_work(setting, message):
    said = cli("check", script_spec(sweep=setting), code=2).stderr
    assert message in said and said.count("demo.yaml:") == 1


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_sampler_whose_package_is_missing_is_refused_before_any_trial(monkeypatch, command):
    monkeypatch.setitem(sys.modules, "cmaes", None)
    spec = script_spec(search=UNIT | {"y": UNIT["x"]}, sweep={"sampler": by_class("CmaEsSampler")})
    said = cli(command, spec, code=2).stderr
    assert "CmaEsSampler fails when it is tried" in said and "Install the package that has cmaes" in said
    assert not Path("sweeps/demo").exists()


def test_check_tries_a_pruner():
    Path("careless.py").write_text(OWN.replace('params["x"]', 'params["typo"]'))
    pruner = {"class": "careless.py:Above", "args": {"limit": 0.3}}
    said = cli("check", script_spec(sweep={"pruner": pruner}), code=2).stderr
    assert "sweep.pruner: careless.py:Above fails when it is tried on this search: KeyError: 'typo'" in said


@pytest.mark.parametrize(
    "sampler", [by_class("TPESampler", seed=1), by_class("RandomSampler", seed=1), by_class("QMCSampler")], ids=str
)
def test_a_seeded_sampler_goes_on_to_new_points(sampler):
    assert len({trial.params["x"] for trial in simulate(spec_of(sampler=sampler), 20)}) == 20


def test_qmc_keeps_its_place_in_its_sequence():
    points = sorted(trial.params["x"] for trial in simulate(spec_of(sampler="qmc"), 17)[1:])
    assert [int(16 * x) for x in points] == list(range(16))  # as 16 Sobol points do, and chance all but never


@pytest.mark.filterwarnings("ignore:QMCSampler is experimental")
def test_a_samplers_notes_carry_over_to_another_study():
    old, new = (optuna.create_study(study_name="demo", sampler=optuna.samplers.QMCSampler(seed=0)) for _ in range(2))
    old.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=5)
    new.add_trials(old.trials)
    compat.restore_study_notes(new, compat.study_notes(old))
    assert new.ask().suggest_float("x", 0, 1) == old.ask().suggest_float("x", 0, 1)


def test_optunas_grid_sampler_sees_the_values_as_written_and_reaches_its_last_point():
    spec = spec_of(UNIT | {"r": [64, 8]}, sampler=by_class("GridSampler", search_space={"x": [0.1, 0.2], "r": [8, 64]}))
    assert sorted(tuple(trial.params.values()) for trial in simulate(spec, 4)) == [
        (0.1, 8),
        (0.1, 64),
        (0.2, 8),
        (0.2, 64),
    ]


@pytest.mark.parametrize(("metric", "sign"), [("eval_loss", 1), ("accuracy", -1)])
def test_a_gaussian_process_sampler_avoids_where_trials_die_in_either_direction(metric, sign):
    spec = spec_of(sampler=by_class("GPSampler", n_startup_trials=5), metric=metric)
    tried = simulate(spec, 12, lambda params: "failed" if params["x"] > 0.6 else sign * abs(params["x"] - 0.2))
    assert sum(trial.state == "failed" for trial in tried[5:]) <= 2
    assert min(abs(trial.params["x"] - 0.2) for trial in tried) < 0.03


def test_steps_are_lined_up_by_progress():
    def steps(spec, record):
        return steps_of(spec, RankedTrial(spec, record))

    assert steps(spec_of(), with_curve(5, 4, 3, 2, at=[0.05, 0.2, 0.26, 0.7])) == {1: 4, 2: 3, 4: 2}
    assert steps(spec_of(evaluate_at=[0.3, 0.5]), with_curve(5, 4, 3, at=[0.3, 0.5, 1])) == {3: 5, 5: 4, 10: 3}


@pytest.mark.parametrize(("metric", "sign"), [("eval_loss", 1), ("accuracy", -1)])
def test_optunas_median_counts_running_peers_with_other_strides(metric, sign):
    spec = spec_of(pruner=by_class("MedianPruner", n_startup_trials=2), metric=metric)
    peers = [with_curve(sign * n, at=[0.12 + n / 50], metric=metric, number=n) for n in (1, 2)]
    assert "MedianPruner pruned it" in prune_reason(spec, with_curve(sign * 99, metric=metric, number=3), peers)
    assert prune_reason(spec, with_curve(sign * 1.2, metric=metric, number=3), peers) is None


@pytest.mark.integration
@pytest.mark.parametrize(
    "pruner",
    [
        "hyperband",
        by_class("SuccessiveHalvingPruner", min_resource=1, reduction_factor=2),
        by_class("PatientPruner", wrapped_pruner=by_class("MedianPruner", n_startup_trials=1), patience=0),
    ],
    ids=["hyperband", "halving", "patient"],
)
def test_a_pruner_decides_as_in_a_plain_optuna_study(pruner):
    theirs = {
        "hyperband": optuna.pruners.HyperbandPruner(1, 8, reduction_factor=2),
        "optuna.pruners.SuccessiveHalvingPruner": optuna.pruners.SuccessiveHalvingPruner(1, 2),
        "optuna.pruners.PatientPruner": optuna.pruners.PatientPruner(optuna.pruners.MedianPruner(1), 0),
    }[pruner if isinstance(pruner, str) else pruner["class"]]
    body = BOWL.replace("(x - 0.3) ** 2 + 1 / progress", "x + progress")
    cli("run", script_spec(body, sweep={"trials": 10, "sampler": "random", "pruner": pruner}))
    plain = optuna.create_study(study_name="demo", pruner=theirs)
    reached = []
    for x in (trial.params["x"] for trial in trials()):
        asked = plain.ask()
        for step in (1, 2, 4, 8):
            asked.report(x + step / 8, step)
            if step < 8 and asked.should_prune():
                break
        if step == 8:
            plain.tell(asked, x + 1 / 8)
        else:
            plain.tell(asked, state=optuna.trial.TrialState.PRUNED)
        reached.append(step / 8)
    assert [trial.progress for trial in trials()] == reached and min(reached) < 1


def test_optunas_tables_show_a_running_trials_curve():
    with background("run", script_spec(GATED, sweep={"trials": 1})):
        x = wait_for(lambda: trials()[0].history and trials()[0].params["x"])
        (theirs,) = optuna.load_study(study_name="demo", storage="sqlite:///sweeps/sweeper.db").trials
    assert (theirs.state.name, theirs.intermediate_values) == ("RUNNING", {500_000: x + 1})


def test_learn_from_takes_a_study_of_the_same_store():
    cli("run", script_spec(name="old", sweep={"trials": 6, "sampler": "random"}))
    assert "Did you mean old?" in cli("run", script_spec(sweep={"learn_from": "olde"}), code=2).stderr
    other = script_spec(search={"y": [1, 2]}, sweep={"learn_from": "old"})
    assert "searched none of y" in cli("run", other, code=2).stderr
    cli("run", script_spec(search=UNIT | {"y": [1, 2]}, sweep={"learn_from": "old", "trials": 1}))
    assert trials()[0].params["x"] == pytest.approx(0.3, abs=0.12)
    sweeper.open_study("old").delete()
    assert "Going on without it" in cli("resume", "demo", "--trials", 2).stdout
