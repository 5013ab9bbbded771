"""What sweeper asks of Slurm, and what it makes of versions that the test cluster is not."""

import subprocess
import sys
from pathlib import Path

import pytest

import sweeper
from sweeper import launchers
from sweeper.spec.loading import load_with_folder
from tests.support.commands import ROOT, cli, script_spec
from tests.support.slurm import stand_in

ONE_TASK = "--ntasks-per-node=1"


def spec_with(options, size=1):
    return script_spec(resources={"devices_per_trial": size, "slurm": {"gpus_per_node": 2, "sbatch_args": options}})


def directives(spec, *more):
    lines = cli("submit", spec, "--dry-run", *more).stdout.splitlines()
    return [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")]


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        (["--gres-flags=enforce-binding", "--gpu-bind=closest"], [ONE_TASK, "--gres=gpu:2", "--cpus-per-task=8"]),
        (["--gpus-per-node=a100:4"], [ONE_TASK, "--cpus-per-gpu=4"]),
        (["--gpus-per-socket=1", "-c6"], [ONE_TASK]),
        (["-G4"], [ONE_TASK, "--cpus-per-gpu=4"]),
        (["--gpus-per-t=1", "--ntasks=4"], ["--cpus-per-gpu=4"]),
        (["--tres-per-task=cpu=2,gres/gpu=1"], [ONE_TASK]),
        (["--gres=gpu:a100:4"], [ONE_TASK, "--cpus-per-task=16"]),
        (["--cpus-per-g=2"], [ONE_TASK, "--gres=gpu:2"]),
        (["--ntasks-per-gpu=1"], ["--gres=gpu:2", "--cpus-per-gpu=4"]),
    ],
    ids=lambda options: " ".join(options),
)
def test_the_script_leaves_out_what_would_clash_with_sbatch_args(options, ours):
    found = directives(spec_with(options))
    assert found[-len(options) :] == options
    assert [line for line in found[: -len(options)] if line.startswith(("--g", "--cpus", "--ntasks"))] == ours


def test_a_gres_for_something_else_keeps_the_gpus():
    assert directives(spec_with(["--gres scratch:5"]))[-1] == "--gres=gpu:2,scratch:5"


@pytest.mark.parametrize("option", ["--gpus-per-node=4", "--gpus=a100:4", "--gres=gpu:a:3,gpu:b"])
def test_a_trial_is_measured_against_the_gpus_of_sbatch_args(option):
    assert option in directives(spec_with([option], size=4))
    refusal = cli("submit", spec_with([option], size=5), "--dry-run", code=2).stderr
    assert f"asks for 4. Raise {option.partition('=')[0]} in sbatch_args" in refusal


def test_the_tasks_of_an_array_take_turns_on_sqlite_only():
    spec = spec_with(["--array=0-3%2"])
    assert directives(spec)[-1] == "--array=0-3%1"
    assert directives(spec, "--storage", "postgresql://me@127.0.0.1:9/x")[-1] == "--array=0-3%2"


def pretend_job(monkeypatch, job, version, step="exit 1"):
    """A job on one node, which holds four GPUs through --gpus-per-task=1."""
    held = "Nodes=n1 CPU_IDs=0-3 Mem=0 GRES=gpu:a100:4(IDX:0-1,4,6)"
    record = f"JobId={job} JobName=x\n     {held}\n   TresPerTask=gres/gpu=1"
    stand_in(monkeypatch, "scontrol", f'case "$*" in *hostnames*) echo n1;; *"show job"*) echo "{record}";; esac')
    stand_in(monkeypatch, "nvidia-smi", "exit 1")
    stand_in(monkeypatch, "srun", f'[ "$1" = --version ] && exec echo "{version}"\n{step}')
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1")


def test_the_binding_of_the_jobs_own_tasks_does_not_reach_a_step(monkeypatch):
    step = f"""
    [ -n "$SLURM_TRES_BIND$SLURM_GPU_BIND" ] && seen=0 || seen=0,1,4,6
    SLURMD_NODENAME=n1 CUDA_VISIBLE_DEVICES=$seen exec {sys.executable} -m sweeper.launchers.slurm.node"""
    pretend_job(monkeypatch, "101", "slurm 24.05.1", step)
    monkeypatch.setenv("SLURM_TRES_BIND", "gres/gpu:per_task:1")
    monkeypatch.setenv("SLURM_GPU_BIND", "per_task:1")
    slots, warnings = launchers.active().find_slots(load_with_folder(spec_with([]), [])[0].resources, True)
    assert [slot.label for slot in slots] == [f"n1 gpu:{id}" for id in "0146"] and not warnings


def test_gpus_that_a_step_cannot_see_are_reported(monkeypatch):
    step = f"SLURMD_NODENAME=n1 CUDA_VISIBLE_DEVICES=0 exec {sys.executable} -m sweeper.launchers.slurm.node"
    pretend_job(monkeypatch, "102", "a wrapper of the site's own", step)
    _, warnings = launchers.active().find_slots(load_with_folder(spec_with([]), [])[0].resources, True)
    assert len(warnings) == 1 and "holds 4 GPUs on n1, but a step there sees 1" in warnings[0]


def test_an_old_slurm_is_refused_before_anything_is_submitted(monkeypatch):
    stand_in(monkeypatch, "sbatch", '[ "$1" = --version ] && echo "slurm-wlm 21.08.5" || echo 7')
    assert "Slurm 21.08.5, and sweeper needs 22.05" in cli("submit", spec_with([]), code=2).stderr
    assert not Path("sweeps/demo").exists()


def test_an_old_slurm_is_refused_inside_an_allocation(monkeypatch):
    pretend_job(monkeypatch, "103", "slurm 20.11.9")
    stand_in(monkeypatch, "squeue", "true")
    with pytest.raises(sweeper.SweeperError, match=r"Slurm 20\.11\.9, and sweeper needs 22\.05"):
        sweeper.run(spec_with([]))


def test_the_batch_script_quotes_values_and_holds_no_password():
    slurm = {"time": "90m", "account": "a b#c", "setup": "module load cuda", "sbatch_args": ["--comment=x y"]}
    spec = script_spec(name="my (demo)", resources={"slurm": slurm})
    script = cli("submit", spec, "--dry-run", "--storage", "postgresql://me:hush@db/x").stdout
    expected = ['#SBATCH --account="a b#c"', '#SBATCH --comment="x y"', "#SBATCH --time=90", "module load cuda"]
    assert set(expected) <= set(script.splitlines()) and "resume 'my (demo)' &" in script and "hush" not in script
    assert script.endswith((ROOT / "launch/sweep.sbatch").read_text().partition("driver=$!")[2])
    assert not Path("sweeps").exists()
    assert "line break" in cli("check", spec, "--set", 'resources.slurm.account="a\\nb"', code=2).stderr


@pytest.mark.parametrize(
    ("signals", "requeues"),
    [("", True), ("USR1", True), ("USR1 TERM", True), ("TERM", False)],
    ids=["pre-empted", "warned of the time limit", "at the time limit", "cancelled"],
)
def test_a_job_whose_driver_paused_requeues_itself_unless_it_was_cancelled(monkeypatch, signals, requeues):
    driver = f"""
    trap 'touch heard' USR1 TERM
    for name in {signals}; do
      until grep -q 'SigCgt:.*4...$' /proc/$PPID/status; do sleep 0.01; done  # until the script traps SIGTERM
      rm -f heard
      kill -$name $PPID
      until [ -e heard ]; do sleep 0.01; done
    done
    exit 138
    """
    stand_in(monkeypatch, "sweeper", driver)
    stand_in(monkeypatch, "scontrol", "touch requeued")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    subprocess.run(["bash", ROOT / "launch/sweep.sbatch"], timeout=60, check=False)
    assert Path("requeued").exists() == requeues


def test_a_job_keeps_wandb_as_private_as_the_shell_that_submits_it(monkeypatch):
    assert "WANDB_MODE" not in cli("submit", spec_with([]), "--dry-run").stdout
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert "\nexport WANDB_MODE=offline\n" in cli("submit", spec_with([]), "--dry-run").stdout
