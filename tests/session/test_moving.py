"""A project that was copied or moved goes on with its own files, and leaves the original as it was."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import sweeper
from tests.support import tiny
from tests.support.commands import GATED, background, cli, cli_json, script_spec, trials, wait_for, write_spec
from tests.support.slurm import stand_in

SCRIPT = """
Path("ran").write_text(os.environ["SWEEPER_TRIAL"])
Path(os.environ["SWEEPER_TRIAL_DIR"], "saved").touch()
sweeper.report_metrics(1, eval_loss=1 + int(os.environ["SWEEPER_SEED"]) % 2 / 100)
"""


@pytest.fixture(autouse=True)
def original(tmp_path, in_scratch_folder, monkeypatch):
    (tmp_path / "original").mkdir()
    monkeypatch.chdir(tmp_path / "original")
    return tmp_path / "original"


@pytest.fixture
def carry(original, monkeypatch):
    """Copies or moves the project to another depth, and goes there."""

    def carried(how=shutil.copytree):
        place = original.parent / "elsewhere" / "copy"
        place.parent.mkdir()
        how(original, place)
        monkeypatch.chdir(place)
        return place

    return carried


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.fixture(params=["beside", "in the project", "postgres"])
def store(request, monkeypatch):
    if request.param == "in the project":
        monkeypatch.setenv("SWEEPER_STORAGE", "store.db")
    if request.param == "postgres":
        monkeypatch.setenv("SWEEPER_STORAGE", request.getfixturevalue("postgres_server").new_database())
    return request.param


@pytest.mark.integration
def test_no_command_in_a_copy_touches_the_original(store, original, carry, monkeypatch):
    cli("run", script_spec(SCRIPT, sweep={"trials": 1}))
    before = contents(original)
    copy = carry()
    edit("demo.py", "eval_loss=1", "eval_loss=0.5")
    assert cli_json("status", "demo")["folder"] == str(copy / "sweeps/demo")
    cli("retry", "demo", 0)
    cli("resume", "demo")
    assert cli_json("best", "demo")["weights"] == str(copy / "sweeps/demo/trials/1/weights")
    cli("confirm", "demo", "--top", 1, "--seeds", 2)
    assert [run.value for run in trials("demo/confirm")] == [0.5, 0.51]
    cli("clean", "demo")
    if store == "postgres":
        assert "the original would lose its results" in cli("delete", "demo", "--yes", code=2).stderr
        assert len(trials("demo/confirm")) == 2
    else:
        cli("delete", "demo", "--yes")
        assert not Path("sweeps/demo").exists()
    assert contents(original) == before

    monkeypatch.chdir(original)
    cli("resume", "demo", "--trials", 3)
    assert trials()[2].value == 1 and Path("sweeps/demo/trials/2/weights/saved").exists()
    cli("delete", "demo", "--yes")
    assert not Path("sweeps/demo").exists()


def test_a_moved_project_goes_on_and_can_be_deleted(store, carry):
    cli("run", script_spec(SCRIPT, sweep={"trials": 1}))
    carry(shutil.move)
    cli("resume", "demo", "--trials", 2)
    assert Path("ran").read_text() == "1" and Path("sweeps/demo/trials/1/weights/saved").exists()
    cli("delete", "demo", "--yes")
    assert not Path("sweeps/demo").exists()


@pytest.mark.parametrize("way", ["a package", "a shell", "whole paths"])
def test_a_copy_runs_its_own_code_however_the_command_names_it(way, original, carry):
    spec = json.loads(Path(script_spec(SCRIPT, sweep={"trials": 1})).read_text())
    script = "demo.py"
    if way == "a package":
        Path("trainer").mkdir()
        script = Path("demo.py").rename("trainer/__main__.py")
        spec["command"] = [sys.executable, "-m", "trainer"]
    elif way == "a shell":
        spec["command"] = ["sh", "-c", f'exec {sys.executable} "$PWD"/demo.py']
    else:
        edit("demo.py", 'Path("ran")', 'Path(sys.argv[1].partition("=")[2])')
        spec["command"] = [sys.executable, f"{original.parent}//original/demo.py", f"--log={original}/ran-{{trial}}"]
    cli("run", write_spec(spec, "demo"))
    before = contents(original)
    carry()
    edit(script, "eval_loss=1", "eval_loss=2.0")  # within one second, only its size outdates the copied bytecode
    cli("resume", "demo", "--trials", 2)
    cli("run", "demo.yaml", "--trials", 3)
    assert [trial.value for trial in trials()] == [1, 2, 2] and contents(original) == before


def test_a_store_that_was_copied_without_the_studys_folder_deletes_nothing_of_the_original(original, carry):
    cli("run", script_spec(SCRIPT, sweep={"trials": 1}))
    before = contents(original)
    carry()
    shutil.rmtree("sweeps/demo")
    cli("delete", "demo", "--yes")
    assert contents(original) == before


def test_a_copy_whose_output_is_elsewhere_runs_its_own_script(original, carry):
    output = original.parent / "scratch"
    cli("run", script_spec(SCRIPT, sweep={"trials": 1}, output_dir=str(output)))
    before = contents(original)
    carry()
    cli("resume", "demo", "--trials", 2, "--storage", output / "sweeper.db")
    assert Path("ran").read_text() == "1" and contents(original) == before


def test_a_copy_submits_a_job_of_its_own(carry, monkeypatch):
    stand_in(monkeypatch, "sbatch", '[ "$1" = --version ] && echo "slurm 24.05.1" || cat next-job')
    stand_in(monkeypatch, "squeue", 'case "$*" in *--jobs=7*) echo "7|PENDING|Priority";; esac')
    Path("next-job").write_text("7")
    assert sweeper.submit(script_spec(SCRIPT)) == "7"
    Path("next-job").write_text("8")
    assert sweeper.submit("demo.yaml") == "7"
    copy = carry()
    assert cli_json("status", "demo")["jobs"] == [] and sweeper.submit("demo.yaml") == "8"
    assert f"{copy}/sweeps/sweeper.db" in Path("sweeps/demo/slurm/job.sbatch").read_text()


@pytest.mark.integration
def test_two_copies_on_one_store_do_not_run_at_once(original, carry, postgres_server, monkeypatch):
    monkeypatch.setenv("SWEEPER_STORAGE", postgres_server.new_database())
    with background("run", script_spec(GATED, sweep={"trials": 1})) as driver:
        wait_for(lambda: trials()[0].progress == 0.5)
        carry()
        Path("go").touch()
        refusal = cli("resume", "demo", "--trials", 2, "--set", "sweep.timeout=5s", code=2).stderr
        assert f"is running in {original}/sweeps/demo" in refusal
        (original / "go").touch()
        assert driver.wait(60) == 0


@pytest.mark.integration
def test_every_stored_path_leads_to_the_copy(models, original, carry, monkeypatch):
    shutil.copytree(models("mistral"), "model")
    Path("rows").mkdir()
    tiny.write_jsonl("rows/a.jsonl", tiny.pairs(20))
    tiny.write_jsonl("other.jsonl", tiny.pairs(5, seed=1))
    outside = tiny.write_jsonl(original.parent / "test.jsonl", tiny.pairs(5, seed=2))
    Path("mine.py").write_text("def length(completions, **_):\n    return [len(text) for text in completions]\n")
    Path("drawing.py").write_text("from optuna.samplers import RandomSampler as Mine\n")
    metrics = {"general": {"kind": "loss", "data": "other.jsonl"}, "length": {"scorer": f"{original}/mine.py:length"}}
    sweep = {"sampler": {"class": f"{original}/drawing.py:Mine"}}
    spec = tiny.spec_for("model", "rows/*.jsonl", data={"test": outside}, metrics=metrics, sweep=sweep)
    stand_in(monkeypatch, "sbatch", '[ "$1" = --version ] && echo "slurm 24.05.1" || echo 7')
    cli("submit", write_spec(spec))
    copy = carry()
    spec = sweeper.open_study("tiny").spec
    assert (spec.model.name, spec.data.train) == (f"{copy}/model", f"{copy}/rows/*.jsonl")
    assert spec.data.test == outside and str(original) not in spec.model_dump_json()


@pytest.mark.integration
def test_a_moved_study_of_variants_keeps_them_and_trains_and_exports_from_its_own_files(models, original, carry):
    for name in ("mistral", "llama"):
        shutil.copytree(models(name), name)
    tiny.write_jsonl("rows.jsonl", tiny.pairs(20))
    Path("mine.py").write_text("def length(completions, **_):\n    return [len(text) for text in completions]\n")
    search = {"model.name": ["./mistral", "./llama"]}
    spec = tiny.spec_for("", "rows.jsonl", search=search, metrics={"length": {"scorer": "mine.py:length"}})
    del spec["model"]["name"]
    cli("run", write_spec(spec), "--trials", 1)
    copy = carry(shutil.move)
    shutil.rmtree("sweeps/tiny/tokens")
    cli("resume", "tiny", "--trials", 2)
    cli("run", "spec.yaml", "--trials", 4)
    assert [trial.state for trial in trials("tiny")] == ["complete"] * 2
    assert [variant["trials"] for variant in cli_json("best", "tiny")["variants"]] == [1, 1]
    cli("export", "tiny", "out", "--trial", 0)
    assert Path(json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"]).parent == copy
    assert str(original) not in Path("out/sweep.yaml").read_text() and not original.exists()
