"""Optuna's tables, when users change them through Optuna or the dashboard."""

import http.client
import socket
from pathlib import Path

import optuna
import pytest

import sweeper
from tests.support.commands import background, cli, script_spec, states, wait_for

ONE = {"trials": 1}


def contents(name, url):
    trials = optuna.load_study(study_name=name, storage=url).trials
    return [(trial.state, trial.params, trial.distributions, trial.intermediate_values) for trial in trials]


@pytest.mark.parametrize("name", ["theirs", "demo"])
def test_a_study_deleted_through_optuna_goes_on_and_leaves_the_heir_of_its_ids_alone(name):
    url = "sqlite:///sweeps/sweeper.db"
    cli("run", script_spec(sweep=ONE))
    sweeper.open_study("demo").enqueue(x=0.25)
    optuna.delete_study(study_name="demo", storage=url)
    theirs = optuna.create_study(study_name=name, storage=url)
    for _ in range(2):
        theirs.ask({"x": optuna.distributions.FloatDistribution(7, 8)})
    before = contents(name, url)

    wider = script_spec(search={"x": {"low": 0.0, "high": 2.0}})
    cli("run", wider)
    assert states() == ["complete"] * 3
    assert contents(name, url) == before
    assert "deleted through Optuna" in cli("dashboard", "demo", code=2).stderr
    sweeper.open_study("demo").delete()
    assert contents(name, url) == before


def test_a_trial_that_was_ended_through_optuna_still_runs(storage):
    cli("run", script_spec(sweep=ONE), "--storage", storage)
    sweeper.open_study("demo", storage).enqueue(x=0.25)
    theirs = optuna.load_study(study_name="demo", storage=storage.replace("postgresql:", "postgresql+psycopg:"))
    theirs.tell(theirs.ask(), 9.0)
    cli("resume", "demo", "--storage", storage)
    assert sweeper.open_study("demo", storage).trial(1).value == pytest.approx(0.05**2 + 1)


def test_the_dashboard_shows_a_study_and_changes_nothing():
    cli("run", script_spec(sweep=ONE))
    sweeper.open_study("demo").enqueue(x=0.25)
    before = Path("sweeps/sweeper.db").read_bytes()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with background("dashboard", "demo", "--port", port):
        wait_for(lambda: f"127.0.0.1:{port}" in Path("driver.log").read_text())

        def ask(method, path, body=None):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()

        for change in [
            ("PUT", "/api/studies/1/note", '{"version": 1, "body": "a note"}'),
            ("POST", "/api/trials/2/tell", '{"state": "Fail"}'),
            ("POST", "/api/studies/1/rename", '{"study_name": "other"}'),
            ("DELETE", "/api/studies/1", "{}"),
        ]:
            status, text = ask(*change)
            assert status == 405 and "only reads" in text
        status, text = ask("GET", "/api/studies/1")
        assert status == 200 and '"demo"' in text
    assert Path("sweeps/sweeper.db").read_bytes() == before
