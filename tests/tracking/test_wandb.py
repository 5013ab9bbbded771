"""The real W&B client, offline and against a stand-in server."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest

import sweeper
from sweeper.tracking.wandb.runs import run_id
from tests.support import wandb_server
from tests.support.commands import GATED, background, cli, cli_json, script_spec, states, trials, wait_for
from tests.support.wandb_server import offline_runs


def interrupt_and_resume(spec, when=lambda: True):
    with background("run", spec) as driver:
        wait_for(lambda: trials()[0].progress == 0.5 and when())
        driver.send_signal(signal.SIGINT)
        assert driver.wait(60) == 130
    Path("go").touch()
    return cli("resume", "demo").stdout


def assert_server_matches_store(server):
    runs = sorted(
        (run for run in server.runs.values() if run["jobType"] == "trial"), key=lambda run: run["displayName"]
    )
    best = min(trials(), key=lambda trial: trial.value)
    assert ["winner" in run.get("tags", ()) for run in runs] == [trial.number == best.number for trial in trials()]
    (summary,) = (run["summary"] for run in server.runs.values() if run["jobType"] == "summary")
    assert (summary["best/trial"], summary["trials"]["nrows"]) == (best.number, len(runs))
    assert len(runs) == len(trials())
    for run, trial in zip(runs, trials(), strict=True):
        assert (run["groupName"], json.loads(run["config"])["x"]["value"]) == ("demo", trial.params["x"])
        assert [row["eval_loss"] for _, row in sorted(run["history"].items())] == [
            point["eval_loss"] for point in trial.history
        ]
        assert (run["summary"]["state"], run["summary"]["eval_loss"]) == ("complete", trial.value)


@pytest.mark.integration
def test_without_a_key_each_trial_is_one_offline_run_even_across_a_resume(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "someone-elses")
    assert "no API key" in interrupt_and_resume(script_spec(GATED, wandb={"tags": ["a"]}))
    runs = offline_runs("sweeps/demo")
    best = cli_json("best", "demo")["number"]
    assert [(run["group"], run["tags"], run["config"]) for run in runs] == [
        ("demo", ["a", "winner"] if trial.number == best else ["a"], trial.params) for trial in trials()
    ]
    assert [run["summary"]["best/trial"] for run in offline_runs("sweeps/demo", "summary")] == [best]
    for run, trial in zip(runs, trials(), strict=True):
        assert run["name"] == f"trial-{trial.number} x={trial.params['x']}"
        assert [row["eval_loss"] for row in run["history"]] == [point["eval_loss"] for point in trial.history]
        assert (run["summary"]["state"], run["summary"]["eval_loss"]) == ("complete", trial.value)
    shutil.rmtree("sweeps/demo/wandb")
    assert cli_json("sync", "demo") == {"online": False, "uploaded": 0, "written": 3}
    assert [run["config"] for run in offline_runs("sweeps/demo")] == [run["config"] for run in runs]


@pytest.mark.integration
def test_online_a_resumed_trial_keeps_its_run_and_the_key_is_written_nowhere(server):
    interrupt_and_resume(script_spec(GATED, wandb={}), when=lambda: server.runs)
    assert_server_matches_store(server)
    (view,) = map(json.dumps, server.views)
    assert all(
        panel in view for panel in ("Parallel Coordinates Plot", "Parameter Importance", "Run History Line Plot")
    )
    assert "/team/sweeper?nw=" in Path("driver.log").read_text()
    assert not [path for path in Path().rglob("*") if path.is_file() and wandb_server.KEY.encode() in path.read_bytes()]


@pytest.mark.integration
def test_with_the_server_down_at_the_start_runs_go_offline_and_sync_uploads_them_once(server):
    server.down = True
    assert "does not answer" in cli("run", script_spec(wandb={"mode": "online"})).stdout
    assert len(offline_runs("sweeps/demo")) == 3
    server.down = False
    assert [cli_json("sync", "demo")["uploaded"] for _ in range(2)] == [3, 0]
    assert_server_matches_store(server)


@pytest.mark.faults
@pytest.mark.parametrize("count", [1, 3], ids=["at the end", "midway"])
def test_a_server_that_goes_down_delays_no_trial_and_sync_catches_up(server, count):
    with background("run", script_spec(GATED, wandb={}, sweep={"trials": count})) as driver:
        wait_for(lambda: server.runs)
        server.down = True
        Path("go").touch()
        wait_for(lambda: states() == ["complete"] * count)
        assert driver.poll() is None  # the trials are done while W&B's client still waits
        assert driver.wait(90) == 0
    assert "sweeper sync demo" in Path("driver.log").read_text()
    server.down = False
    assert cli_json("sync", "demo")["uploaded"] == count
    assert_server_matches_store(server)


def id_of(server, number):
    (id,) = (id for id, run in server.runs.items() if run["displayName"].startswith(f"trial-{number} "))
    return id


def test_deleted_runs_come_back_under_new_ids_and_block_no_other(server):
    cli("run", script_spec(wandb={}))
    for id in {id_of(server, 0), id_of(server, cli_json("best", "demo")["number"]), min(server.runs)}:
        server.delete(id)  # the last of them is the summary
    shutil.rmtree("sweeps/demo/wandb")
    assert cli_json("sync", "demo") == {"online": True, "uploaded": 3, "written": 0}
    assert_server_matches_store(server)


@pytest.mark.faults
def test_a_run_that_is_deleted_while_its_trial_runs_is_sent_again(server):
    with background("run", script_spec(GATED, wandb={}, sweep={"trials": 2})) as driver:
        wait_for(lambda: server.runs)
        time.sleep(1)  # until the client has opened it
        server.delete(id_of(server, 0))
        Path("go").touch()
        assert driver.wait(60) == 0
    assert "trial 0 was deleted" in Path("driver.log").read_text()
    assert_server_matches_store(server)


@pytest.mark.parametrize("part", ["refused", pytest.param("refused_data", marks=pytest.mark.faults)])
@pytest.mark.integration
def test_a_refused_run_fails_the_sync_and_blocks_no_other(server, part):
    cli("run", script_spec())
    first = run_id(sweeper.open_study("demo").record(), 0)
    getattr(server, part)[first] = wandb_server.Refusal(403, "permission denied")
    assert "W&B did not get trial 0" in cli("sync", "demo", code=1).stderr
    assert all(server.runs[id_of(server, number)]["history"] for number in (1, 2))
    getattr(server, part).clear()
    assert cli_json("sync", "demo")["uploaded"] == 1
    assert_server_matches_store(server)


@pytest.mark.integration
def test_a_changed_entity_or_project_gets_the_runs_and_the_view(server, monkeypatch):
    spec = script_spec(wandb={}, sweep={"trials": 1})
    cli("run", spec)
    cli("run", spec, "--set", "wandb.project=other")
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    assert cli_json("sync", "demo")["uploaded"] == 1
    assert server.view_places == [("team", "sweeper"), ("team", "other"), ("lab", "other")]
    for place in server.view_places:
        server.runs = server.projects[place]
        assert_server_matches_store(server)


@pytest.mark.faults
def test_the_view_is_saved_where_wandb_entity_sends_the_runs(server, monkeypatch):
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    cli("run", script_spec(wandb={}, sweep={"trials": 1}))
    assert server.view_places == [("lab", "sweeper")] and server.projects["lab", "sweeper"]
    assert cli_json("sync", "demo")["uploaded"] == 0 and len(server.views) == 1


@pytest.mark.faults
def test_offline_runs_follow_a_changed_project():
    spec = script_spec(wandb={}, sweep={"trials": 1})
    cli("run", spec)
    cli("run", spec, "--set", "wandb.project=other")
    assert [run["project"] for kind in ("trial", "summary") for run in offline_runs("sweeps/demo", kind)] == [
        "other"
    ] * 2


@pytest.mark.parametrize(
    "trusted_by",
    [
        "REQUESTS_CA_BUNDLE",
        pytest.param("SSL_CERT_FILE", marks=pytest.mark.faults),
    ],
)
def test_a_server_with_its_own_authority_fails_a_sync_until_that_is_trusted(monkeypatch, tmp_path, trusted_by):
    certificate, other = (wandb_server.self_signed(tmp_path / name) for name in ("own.pem", "other.pem"))
    server = wandb_server.Server(certificate)
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", wandb_server.KEY)
    for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.setenv(name, str(other))
    try:
        cli("run", script_spec(sweep={"trials": 1}))
        assert "set REQUESTS_CA_BUNDLE" in cli("sync", "demo", code=1).stderr
        monkeypatch.setenv(trusted_by, str(certificate))
        assert cli_json("sync", "demo")["uploaded"] == 1
        assert_server_matches_store(server)
    finally:
        server.shutdown()


@pytest.mark.faults
def test_a_second_driver_with_another_project_moves_the_study_there(server):
    spec = script_spec(GATED, wandb={}, sweep={"trials": 2})
    with background("run", spec) as first:
        wait_for(lambda: server.runs)
        with background("run", spec, "--set", "wandb.project=other", log="second.log") as second:
            wait_for(lambda: len(server.projects["team", "other"]) == 2, 30)
            Path("go").touch()
            assert first.wait(60) == second.wait(60) == 0
    server.runs = server.projects["team", "other"]
    assert_server_matches_store(server)
