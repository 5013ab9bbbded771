"""Real trials that are killed, paused or run out of memory end with the uninterrupted result."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from sweeper.launchers import supervisor
from tests.driver.test_faults import fill_disk, small_disk
from tests.support import reference, tiny, warm
from tests.support.commands import background, events, trials, wait_for, workers, write_spec
from tests.training.test_strategies import allow_cpu_fsdp

pytestmark = pytest.mark.faults

TRIAL = Path("sweeps/tiny/trials/0")


def long_trial(models, **sections):
    sections = {"train": {"epochs": 6, "lora_dropout": 0.1}, "resources": tiny.on_ranks(2)} | sections
    return write_spec(tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", tiny.pairs(42)), **sections))


def heard(kind, attempt):
    return sum(event["type"] == kind for event in events(TRIAL, attempt))


def rank(number):
    of_rank = (process for process, variables in workers().items() if variables.get("RANK") == str(number))
    return warm.behind(next(process for process in of_rank if supervisor.__file__ not in process.cmdline()))


def result(study):
    trial = study.best()
    return trial.history, Path(trial.weights, "adapter_model.safetensors").read_bytes()


def kill_during_a_save(attempt):
    """Freezes rank 0 as soon as a checkpoint is begun, and kills it if that one is still unfinished."""
    writer = rank(0)
    partial = TRIAL / f"attempt-{attempt}/partial"
    while True:
        if any(partial.glob("checkpoint-*/*")):
            writer.suspend()
            time.sleep(0.05)
            if any(partial.glob("checkpoint-*/*")):
                return writer.kill()
            writer.resume()
        assert writer.is_running()
        time.sleep(0.001)


def test_a_trial_killed_midway_and_again_during_a_save_ends_bit_equal(models):
    spec = long_trial(models, model={"dtype": "bf16"}, sweep={"select": "best"})
    whole = sweeper.run(spec, overrides=["study=whole"])
    often = ["--set", "sweep.checkpoint_every=0.001s"]
    with background("run", spec, *often):
        wait_for(lambda: heard("checkpoint", 1) >= 5)
    wait_for(lambda: not workers(), seconds=30)
    with background("run", spec, *often) as driver:
        wait_for(lambda: heard("checkpoint", 2) >= 5)
        kill_during_a_save(attempt=2)
        assert driver.wait(200) == 0
    study = sweeper.open_study("tiny")
    assert study.best().attempts == 3 and heard("step", 3) <= 20  # of 30
    assert result(study) == result(whole)
    assert not list(TRIAL.glob("*/checkpoint-*")) and not workers()


@pytest.mark.parametrize(
    ("strategy", "method"), [("ddp", "lora"), ("zero2", "full"), ("zero3", "lora"), ("fsdp", "lora"), ("fsdp", "full")]
)
def test_a_signal_checkpoints_and_the_trial_goes_on_to_the_uninterrupted_score(models, monkeypatch, strategy, method):
    if strategy == "fsdp":
        allow_cpu_fsdp(monkeypatch)
    train = {"epochs": 4, "learning_rate": 1e-3, "method": method}
    spec = long_trial(models, train=train, resources=tiny.on_ranks(2, strategy=strategy))
    with background("run", spec) as driver:
        wait_for(lambda: heard("step", 1) >= 3, seconds=400)
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(120) == 128 + signal.SIGTERM
    (paused,) = trials("tiny")
    assert (paused.state, workers()) == ("paused", {}) and paused.progress > 0
    (checkpoint,) = TRIAL.glob("*/checkpoint-*")
    assert any(checkpoint.glob("*.safetensors")) == (strategy == "ddp")  # the others hold shards alone
    Path("rows.jsonl").unlink()
    fewer = ["resources.devices_per_trial=1"] if strategy == "ddp" else []
    study = sweeper.resume("tiny", overrides=fewer)
    assert heard("step", 1) + heard("step", 2) == 20
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)


@pytest.mark.cold
def test_a_lone_rank_that_is_killed_goes_on_to_the_uninterrupted_score(models):
    spec = long_trial(models, resources=tiny.on_ranks(1), train={"epochs": 4}, sweep={"checkpoint_every": "0.001s"})
    with background("run", spec) as driver:
        wait_for(lambda: heard("checkpoint", 1) >= 2)
        rank(0).kill()
        assert driver.wait(120) == 0
    study = sweeper.open_study("tiny")
    assert study.best().attempts == 2 and "the worker died of SIGKILL" in study.logs(0)
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)


@pytest.mark.cold  # nothing is left of torchrun and its ranks
def test_a_second_ctrl_c_stops_a_trial_that_cannot_checkpoint(models):
    with background("run", long_trial(models, train={"epochs": 500})) as driver:
        wait_for(lambda: heard("step", 1))
        rank(1).suspend()
        os.killpg(driver.pid, signal.SIGINT)
        wait_for(lambda: "Pausing" in Path("driver.log").read_text())
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(30) == 130
    assert (trials("tiny")[0].state, workers()) == ("paused", {})


def test_a_full_disk_pauses_a_trial_that_is_saving(models):
    spec = long_trial(models, resources=tiny.on_ranks(1), train={"epochs": 4}, sweep={"checkpoint_every": "0.001s"})
    with small_disk("32m"), background("run", spec, "--storage", "outside.db") as driver:
        wait_for(lambda: heard("checkpoint", 1) >= 2)
        rank(0).suspend()
        fill_disk()
        rank(0).resume()
        assert driver.wait(90) == 1 and "is full" in Path("driver.log").read_text()
        Path("sweeps/ballast").unlink()
        study = sweeper.run(spec, storage="outside.db")
        assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    """A very wide MLP makes each example's activations cost about 90 MiB."""
    folder = tmp_path_factory.mktemp("hungry")
    model = tiny.build_model("mistral", folder / "model", intermediate_size=49_152, num_hidden_layers=1)
    rows = [{"text": f"{index} " + " ".join(tiny.WORDS * 5)} for index in range(20)]
    search = {"weight_decay": [0.0, 0.1]}
    return tiny.spec_for(
        model,
        tiny.write_jsonl(folder / "rows.jsonl", rows),
        train={"batch_size": 8},
        search=search,
        sweep={"evaluate_at": [1]},
        data={"eval": 0.2},
    )


def assert_recovered(study, batch_size=8):
    first, second = study.trials()
    assert (first.state, second.state, second.attempts) == ("complete", "complete", 1) and first.attempts > 1
    assert first.micro_batch_size == second.micro_batch_size < batch_size


@pytest.mark.cold
def test_under_max_memory_a_trial_shrinks_to_the_uncapped_score_and_the_next_starts_from_there(hungry):
    free = sweeper.run(hungry, overrides=["study=free", "resources.max_memory=999GiB"])  # none is spent on speed
    cap = free.best().peak_memory_bytes - 300 * 2**20
    capped = sweeper.run(hungry, overrides=[f"resources.max_memory={cap}"])
    assert_recovered(capped)
    for trial, uncapped in zip(capped.trials(), free.trials(), strict=True):
        assert (trial.params, uncapped.micro_batch_size) == (uncapped.params, 8)
        assert trial.eval_loss == approx(uncapped.eval_loss, abs=1e-4) and trial.peak_memory_bytes <= cap


@contextlib.contextmanager
def memory_cgroup(limit):
    """Yields the file that a process writes its id into, to join."""
    old = Path("/sys/fs/cgroup/memory")
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    ours = f"{old}{groups['memory']}" if old.is_dir() else f"{old.parent}{groups['']}"
    group = Path(ours) / f"sweeper-test-{os.getpid()}"  # inside our own group, so that its limits go on applying
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if old.is_dir() else "memory.max")).write_text(str(limit))
    except OSError:
        with contextlib.suppress(OSError):
            group.rmdir()
        pytest.skip("needs the right to create a memory cgroup")
    try:
        yield group / "cgroup.procs"
    finally:
        wait_for(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


@pytest.mark.cold
def test_a_trial_that_the_kernel_kills_for_memory_shrinks_and_goes_on(hungry):
    # Sixteen examples take 1,400 MiB and eight take 700, so this holds whether the libraries take 400 MiB or 1,000.
    spec = write_spec(hungry | {"train": hungry["train"] | {"batch_size": 16, "epochs": 2}})
    with memory_cgroup(1750 * 2**20) as members, background("run", spec) as driver:
        members.write_text(str(driver.pid))
        assert driver.wait(400) == 0
    study = sweeper.open_study("tiny")
    assert_recovered(study, batch_size=16)
    assert study.best().eval_loss == approx(reference.trained_score(study, study.best().params), abs=1e-4)


def test_a_trial_is_oom_only_after_the_smallest_micro_batch_and_checkpointing(hungry):
    rows = tiny.write_jsonl(
        "long.jsonl", [{"text": f"{index} " + " ".join(tiny.WORDS * (50 if index == 3 else 1))} for index in range(9)]
    )
    changes = [
        f"data.train={rows}",
        f"data.eval={hungry['data']['train']}",
        "data.max_eval_examples=1",
        "train.batch_size=2",
    ]
    with pytest.raises(sweeper.RunError):
        sweeper.run(hungry, overrides=[*changes, "resources.max_memory=1400MiB"], trials=1)
    (trial,) = trials("tiny")
    assert (trial.state, trial.attempts, trial.micro_batch_size, trial.activation_checkpointing) == ("oom", 4, 1, True)
    assert "More GPUs will not help" in trial.error
    assert all(heard("step", attempt) <= 1 for attempt in (1, 2, 3, 4))  # the long example is tried early
