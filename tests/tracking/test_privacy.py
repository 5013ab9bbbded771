"""What W&B gets without being asked, and its own switches."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import sweeper
from sweeper.api.doctor import doctor
from sweeper.protocol.examples import Examples, Question
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.history import HistoryPoint
from sweeper.spec.loading import load_spec
from sweeper.store.database import Database, choose_url
from sweeper.store.records import Point, StudyRecord
from sweeper.store.studies import create_study
from tests.support import tiny
from tests.support.commands import cli, cli_json, script_spec, write_spec
from tests.support.wandb_server import offline_records, offline_runs

MARKER = "zebrafinch"


@pytest.fixture
def home(monkeypatch, tmp_path):
    """An empty home folder."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


def store_a_finished_study(**sections):
    """A study of the built-in trainer, with the marker in all its texts. It is stored without starting torch."""
    for folder in (f"{MARKER}/a/base", f"{MARKER}/b/base"):
        Path(folder).mkdir(parents=True)
        Path(folder, "config.json").write_text("{}")
    rows = tiny.write_jsonl(f"{MARKER}/rows.jsonl", tiny.pairs(10))
    search = {
        "model.name": [f"./{MARKER}/a/base", f"./{MARKER}/b/base", "someone/on-the-hub"],
        "model.chat_template": ["chatml", "{{ messages }}" + MARKER],
        "data.system": [MARKER],
        "data.template": [{"prompt": MARKER + " {{ prompt }}", "completion": "{{ completion }}"}],
        "data.train": [rows],
        "target_modules": [".*(q|v)_proj"],
    }
    spec = load_spec(write_spec(tiny.spec_for(f"./{MARKER}/a/base", rows, search=search, **sections)))
    points = [{name: choices[0] for name, choices in variant.space.items()} for variant in spec.variants]
    settings = spec.model_dump(mode="json")
    record = StudyRecord("tiny", "0" * 32, settings, str(Path.cwd()), len(points), {}, time.time())
    with create_study(Database(choose_url(None)), record).change() as change:
        for params in points:
            trial = change.add(params)
            change.save_questions([Question(0, 0, f"{MARKER} prompt", f"{MARKER} reference")], trial.variant)
            evaluation = {"progress": 1.0, "eval_loss": 1.0 + trial.number}
            trial.attempts = trial.points = 1
            trial.history = [HistoryPoint.from_json(evaluation)]
            if trial.number == 1:
                trial.state = "failed"
                trial.reason = trial.error = f"Cannot use '{MARKER}'\n  Log: {record.folder.trial(1).log()}"
            else:
                trial.state = "complete"
                trial.value = evaluation["eval_loss"]
                trial.selected_at = 1.0
            change.save(trial, [Point(evaluation, Examples([1.0], answers=[f"{MARKER} answer"]))])


def written_offline(study_folder):
    """All that `wandb sync` would send: the runs' records and their files."""
    texts = []
    for records in offline_records(study_folder):
        for record in records:
            for entry in record.get("artifact", {}).get("manifest", {}).get("contents", []):
                staged = Path(entry.pop("local_path"))  # the client sends the file that this names, not the name
                texts.append(staged.read_text())
            texts.append(json.dumps(record))
    files = StudyFolder(Path(study_folder)).wandb.glob("offline-run-*/files/**/*")
    return "\n".join(texts + [file.read_text() for file in files if file.is_file()])


def sent_to(server):
    return b"\n".join(server.received).decode(errors="replace")


@pytest.fixture
def temporary(monkeypatch):
    """An empty folder for temporary files. Its path is short, since the client puts a socket there."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.mark.integration
def test_no_path_is_sent_and_answers_only_on_request_and_no_copy_is_left_around(server, home, temporary, tmp_path):
    store_a_finished_study(wandb={"mode": "auto"})
    assert cli_json("sync", "tiny")["uploaded"] == 6
    sent = sent_to(server)
    assert '"columns"' in sent  # the table of trials came, so files are searched too
    for private in (MARKER, tmp_path.name, sys.prefix):
        assert private not in sent

    configs = [json.loads(run["config"]) for run in server.runs.values() if run["jobType"] == "trial"]
    assert configs[0]["model"]["value"] == "base"
    names = sorted({config["model_name"]["value"] for config in configs})
    assert [name.partition("#")[0] for name in names] == ["base", "base", "someone/on-the-hub"]
    assert "chatml" in {config["model_chat_template"]["value"] for config in configs}
    assert {config["target_modules"]["value"] for config in configs} == {".*(q|v)_proj"}

    cli("sync", "tiny", "--set", "wandb.answers=true")
    sent = sent_to(server)
    assert all(f"{MARKER} {part}" in sent for part in ("prompt", "reference", "answer"))
    assert tmp_path.name not in sent
    assert list(temporary.rglob("*.json")) == []
    assert list(home.iterdir()) == []


@pytest.mark.integration
def test_offline_runs_hold_nothing_of_a_scripts_texts_paths_or_errors(home, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_NOTES", MARKER)
    body = f"""
    print("{MARKER}")
    assert x, "a bad row: {MARKER}"
    sweeper.report_metrics(1.0, eval_loss=x)
    """
    search = {
        "x": [0, 1],
        "optimiser": ["adam"],
        "system": [f"You are a {MARKER}."],
        "files": [[f"{tmp_path}/rows.jsonl", f"{MARKER}/rows.jsonl"]],
    }
    cli("run", script_spec(body, search=search, wandb={"mode": "offline"}))
    assert any(MARKER in (trial.error or "") for trial in sweeper.open_study("demo").trials())
    written = written_offline("sweeps/demo")
    assert all(public in written for public in ("optimiser=adam", "rows.jsonl", '"failed"', '"columns"'))
    for private in (MARKER, tmp_path.name, sys.prefix):
        assert private not in written
    assert list(home.iterdir()) == []


def wandb_finding(*arguments):
    return next(finding["detail"] for finding in doctor(*arguments) if finding["check"] == "wandb")


@pytest.mark.integration
@pytest.mark.parametrize(("switch", "mode"), [("variable", "disabled"), ("file", "offline"), ("file", "disabled")])
def test_wandbs_own_switch_overrules_the_spec_in_every_command(server, home, monkeypatch, switch, mode):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    spec = Path(script_spec(wandb={"mode": "online"}, sweep={"trials": 1})).absolute()
    folder = spec.parent / "sweeps/demo"
    if switch == "variable":
        monkeypatch.setenv("WANDB_MODE", mode)
    else:
        subprocess.run([sys.executable, "-m", "wandb", mode], check=True, capture_output=True)
    cli("run", spec)

    # The project's settings file also holds for a command that is given in another folder.
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert mode in wandb_finding(spec)
    sync = ["sync", "demo", "--storage", spec.parent / "sweeps/sweeper.db"]
    if mode == "disabled":
        assert "W&B is disabled" in cli(*sync, code=1).stderr
        assert not (folder / "wandb").exists()
    else:
        assert cli_json(*sync)["online"] is False
        assert len(offline_runs(folder)) == 1
    assert server.received == []
