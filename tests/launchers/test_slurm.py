import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from sweeper.protocol.folders import AttemptFolder
from sweeper.session.studies import forget_ended_jobs
from tests.support import reference, tiny
from tests.support.commands import GATED, ROOT, cli, cli_json, events, script_spec, states, trials, wait_for, write_spec
from tests.support.slurm import Cluster, ask, restart_now, stand_in, state

pytestmark = pytest.mark.slurm

BOTH = {"slurm": {"nodes": 2, "gpus_per_node": 2}}
PLACED = """
place = [os.environ[name] for name in ("SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")]
Path(f"place-{x}").write_text(" ".join(place))
""" + GATED  # fmt: skip


@pytest.fixture(scope="module")
def running_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def cluster(running_cluster):
    yield running_cluster
    for log in (*Path().glob("**/*.log"), *running_cluster.folder.glob("[sn]*.log")):  # shown if the test failed
        print(f"--- {log}\n{log.read_text()[-2500:]}")
    running_cluster.reset()


def submit(spec, *more):
    return cli("submit", spec, *more).stdout.strip()


def halfway(count, storage=None):
    wait_for(lambda: [(t.state, t.progress) for t in trials(storage=storage)].count(("running", 0.5)) == count)


def places():
    return sorted(tuple(path.read_text().split()) for path in Path().glob("place-*"))


def finish(job, cluster):
    Path("go").touch()
    wait_for(lambda: state(job) in ("COMPLETED", "FAILED"), seconds=240)
    assert state(job) == "COMPLETED"
    wait_for(lambda: not cluster.processes_on(), seconds=30)


def test_trials_fill_both_nodes_and_the_login_node_steers_them_without_opening_the_database(cluster):
    spec = script_spec(
        PLACED, resources=BOTH, sweep={"trials": 6, "sampler": "random"}, output_dir="my 100% #1; $(sweeps)"
    )
    storage = "my 100% #1; $(sweeps)/sweeper.db"
    job = submit(spec)
    assert submit(spec) == job and len(ask("squeue", "-h").splitlines()) == 1
    halfway(4, storage)
    assert places() == [(node, gpu, job) for node in ("n1", "n2") for gpu in "01"]
    login = sweeper.open_study(spec)
    login.store.database.engine = None  # any use of the real file would now fail
    assert login.status()["jobs"] == [{"id": job, "state": "RUNNING", "reason": None}]
    assert login.enqueue(x=0.0) == 4 and login.stop(1)
    assert "outside search.x" in cli("enqueue", spec, "x=7", code=2).stderr
    assert "unsafe across hosts" in cli("run", spec, code=2).stderr
    wait_for(lambda: [trial.state for trial in login.trials()][1::3] == ["stopped", "running"])
    finish(job, cluster)
    assert states(storage=storage) == ["complete", "stopped", *["complete"] * 4]
    assert cli_json("best", spec)["number"] == 4
    assert "Best: trial 4" in Path(storage).with_name("demo").joinpath(f"slurm/{job}.log").read_text()


def test_two_trials_share_each_gpu_of_the_allocation(cluster):
    resources = {"trials_per_device": 2, "slurm": {"nodes": 2, "gpus_per_node": 1}}
    job = submit(script_spec(PLACED, resources=resources, sweep={"trials": 5, "sampler": "random"}))
    halfway(4)
    assert [node for node, _, _ in places()] == ["n1", "n1", "n2", "n2"] and len(set(places())) == 2
    assert [len(place["trials"]) for place in cli_json("status", "demo")["devices"]] == [2, 2]
    finish(job, cluster)
    assert states() == ["complete"] * 5


def test_a_qlora_trial_over_two_nodes_survives_a_requeue_and_a_pre_emption_with_the_one_process_score(cluster, models):
    resources = tiny.on_ranks(2, slurm={"nodes": 2, "gpus_per_node": 0})
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    spec = tiny.spec_for(models("mistral"), rows, resources=resources, train={"epochs": 12, "learning_rate": 3e-4})
    job = submit(write_spec(spec))
    # The time limit signals the batch script; pre-emption signals every step.
    for attempt, signal in enumerate((["--batch", "--signal=USR1"], ["--signal=TERM"]), 1):
        wait_for(lambda: len(events("sweeps/tiny/trials/0", attempt)) > 5)  # noqa: B023
        held = [p for p in cluster.processes_on() if p.cmdline()[-2:] == ["-m", "sweeper.training"]]
        ranks = [process.suspend() or process.environ() for process in held]  # or it would be over too soon
        assert sorted((rank["RANK"], rank["SLURMD_NODENAME"]) for rank in ranks) == [("0", "n1"), ("1", "n2")]
        ask("scancel", *signal, job)
        verdict = Path(f"sweeps/tiny/trials/0/attempt-{attempt}/verdict.json")
        wait_for(lambda: verdict.exists() and '"pause": true' in verdict.read_text())  # noqa: B023
        for process in held:
            process.resume()
        restart_now(job)
        assert [event["type"] for event in events("sweeps/tiny/trials/0", attempt)[-2:]] == ["checkpoint", "finished"]
    finish(job, cluster)
    study = sweeper.open_study("tiny")
    assert (study.best().attempts, study.best().world_size) == (3, 2)
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)


def test_a_final_model_is_trained_and_exported_by_a_job(cluster, models):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(21))
    resources = {"slurm": {"gpus_per_node": 0}}
    sweeper.run(tiny.spec_for(models("mistral"), rows, resources=resources, sweep={"evaluate_at": [1]}))
    job = cli("final", "tiny", "my model", "--submit").stdout.strip()
    assert not Path("my model").exists()
    finish(job, cluster)
    assert "all 21 examples" in Path("my model/README.md").read_text()
    assert "started on n" in Path(f"sweeps/tiny/slurm/{job}.log").read_text()


def test_the_job_requeues_itself_before_its_real_time_limit(cluster):
    job = submit(script_spec(GATED, resources={"slurm": {"time": "1m"}}, sweep={"trials": 1}))
    halfway(1)
    restart_now(job)
    finish(job, cluster)
    assert [(trial.state, trial.attempts) for trial in trials()] == [("complete", 2)]


def test_scancel_leaves_no_process_and_the_hand_written_script_goes_on(cluster, monkeypatch):
    spec = script_spec(GATED, resources=BOTH, sweep={"trials": 5})
    job = submit(spec)
    halfway(4)
    ask("scancel", job)
    wait_for(lambda: state(job) == "CANCELLED" and not cluster.processes_on(), seconds=30)
    assert states() == ["paused"] * 4
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    finish(ask("sbatch", "--parsable", ROOT / "launch/sweep.sbatch", spec), cluster)
    assert states() == ["complete"] * 5


@pytest.mark.parametrize("node", ["n2", "n1"], ids=["a worker's", "the driver's"])
def test_a_killed_node_costs_only_unfinished_work(cluster, node):
    spec = script_spec(GATED, resources=BOTH, sweep={"trials": 6, "sampler": "random", "start_from": [{"x": 0.0}]})
    Path("demo.py").write_text(Path("demo.py").read_text().replace("while not", "while x and not"))
    job = submit(spec)
    halfway(4)
    cluster.kill_node(node)
    # What slurmctld does by itself after SlurmdTimeout.
    ask("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=killed")
    cluster.start(node, "slurmd", "-D", "-N", node)
    ask("scontrol", "update", f"NodeName={node}", "State=RESUME")
    restart_now(job)
    finish(job, cluster)
    assert states() == ["complete"] * 6 and trials()[0].attempts == 1
    assert all(trial.value == trial.params["x"] and len(trial.history) == 2 for trial in trials())


def test_two_jobs_share_a_postgres_study(cluster, postgres_server):
    storage = postgres_server.new_database()
    spec = script_spec(PLACED, resources={"slurm": {"gpus_per_node": 2}}, sweep={"trials": 9})
    jobs = [submit(spec, "--storage", storage) for _ in range(2)]
    halfway(4, storage)
    assert {job for _, _, job in places()} == set(jobs) and len({place[:2] for place in places()}) == 4
    Path("go").touch()
    wait_for(lambda: state(jobs[0]) == "COMPLETED")
    finish(jobs[1], cluster)
    assert states(storage=storage) == ["complete"] * 9 and len(places()) == 9
    assert not subprocess.run(["grep", "-rl", "s3cret", "."], check=False, capture_output=True).stdout


# Starts one real step on each slot, as the driver does, and writes what each node of it was given.
SURVEY = """
import json, subprocess, sys
from pathlib import Path
from sweeper import launchers
from sweeper.launchers.slurm import allocation
from sweeper.spec.loading import load_with_folder

slots, warnings = launchers.active().find_slots(load_with_folder(sys.argv[1], [])[0].resources, True)
say = ["sh", "-c", "echo $SLURMD_NODENAME=$CUDA_VISIBLE_DEVICES"]
steps = [allocation.srun([node.name for node in slot.nodes]) for slot in slots]
given = [sorted(allocation.command(*step, *say, variables=allocation.step_variables()).split()) for step in steps]
Path("survey.json").write_text(json.dumps([[slot.label for slot in slots], given, warnings]))
"""
EACH = ["n1 gpu:0", "n1 gpu:1", "n2 gpu:0", "n2 gpu:1"]


def survey(options, **resources):
    Path("survey.py").write_text(SURVEY)
    spec = write_spec({"model": {"name": "any/model"}, "data": {"train": {"hub": "any/rows"}}, "resources": resources})
    job = ask(
        "sbatch", "--parsable", "-N2", *options.split(), "-o", "job.log", "--wrap", f"{sys.executable} survey.py {spec}"
    )
    wait_for(lambda: state(job) in ("COMPLETED", "FAILED"))
    return json.loads(Path("survey.json").read_text()) if state(job) == "COMPLETED" else Path("job.log").read_text()


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("--exclusive", EACH),
        ("--exclusive --gres=gpu:1,scratch:2", EACH),
        ("--ntasks-per-node=2 --gpus-per-task=1", EACH),
        ("--gpus=3", EACH[:3]),
    ],
)
def test_each_gpu_that_the_job_holds_gets_a_slot_and_reaches_its_step(options, labels):
    found, given, warnings = survey(options)
    assert (found, warnings) == (labels, [])
    assert given[:3] == [["n1=0,1"], ["n1=0,1"], ["n2=0,1" if labels == EACH else "n2=0"]]


def test_a_trial_that_spans_nodes_gets_as_many_gpus_on_each():
    assert survey("--gpus=4", devices_per_trial="all") == [["n1 gpu:0,1 + n2 gpu:0,1"], [["n1=0,1", "n2=0,1"]], []]
    labels, given, warnings = survey("--gpus=3", devices_per_trial="all")
    assert (labels, given) == (["n1 gpu:0 + n2 gpu:0"], [["n1=0", "n2=0"]]) and "only 1 on each" in warnings[0]
    assert "Ask for the same number on each node" in survey("--gpus=3", devices_per_trial=3)


@pytest.mark.parametrize(
    "options",
    [
        ["--gpus-per-node=2"],
        ["--gpus-per-task=2"],
        ["-G 4", "--cpus-per-gpu=2"],
        ["--gpus-per-node=2", "--ntasks-per-gpu=1"],
    ],
    ids=" ".join,
)
def test_gpu_options_in_sbatch_args_decide_what_the_job_gets(options):
    spec = script_spec(resources={"slurm": {"nodes": 2, "sbatch_args": options, "setup": ["sleep 60"]}})
    job = submit(spec)
    wait_for(lambda: state(job) == "RUNNING")
    assert "JOB_GRES=gpu:4\n" in ask("scontrol", "--details", "show", "job", job)


def test_trials_run_on_the_gpus_of_an_exclusive_job_whose_user_may_not_see_the_nodes(cluster, monkeypatch):
    nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"
    stand_in(monkeypatch, "scontrol", f'case "$*" in *"show node"*) exec {nobody} $real "$@";; esac; exec $real "$@"')
    assert "denied" in subprocess.run(["scontrol", "show", "node"], capture_output=True, text=True, check=False).stderr
    asked = {"nodes": 2, "gpus_per_node": 0, "sbatch_args": ["--exclusive"]}
    job = submit(script_spec(PLACED, resources={"slurm": asked}, sweep={"trials": 4}))
    wait_for(lambda: len(places()) == 4 or state(job) == "FAILED")
    finish(job, cluster)
    assert places() == [(node, gpu, job) for node in ("n1", "n2") for gpu in "01"]
    # n1 resolves nowhere, so ranks on two nodes could not meet there.
    orders = json.loads(AttemptFolder(Path("sweeps/demo/trials/0/attempt-1")).orders.read_text())
    assert orders["slot"]["nodes"][0]["address"] == "localhost"


def test_the_tasks_of_an_array_are_listed_left_alive_and_requeued_one_by_one(cluster, postgres_server, monkeypatch):
    storage = postgres_server.new_database()
    spec = script_spec(PLACED, resources={"slurm": {"sbatch_args": ["--array=0-1"]}}, sweep={"trials": 2})
    array = submit(spec, "--storage", storage)
    halfway(2, storage)
    jobs = sorted((job for _, _, job in places()), key=int)
    assert jobs[0] == array != jobs[1]
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "another")
        forget_ended_jobs(sweeper.open_study("demo", storage).store.database)
        status = cli_json("status", spec, "--storage", storage)
    assert [(job["id"], job["state"]) for job in status["jobs"]] == [(job, "RUNNING") for job in jobs]
    assert len(status["drivers"]) == 2
    ask("scancel", "--batch", "--signal=USR1", f"{array}_1")
    wait_for(lambda: state(f"{array}_1") == "PENDING")
    assert state(f"{array}_0") == "RUNNING"
