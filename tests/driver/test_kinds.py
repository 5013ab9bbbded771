"""How the driver fits the built-in trainer into a GPU's memory, and reads its crashes."""

from dataclasses import replace
from pathlib import Path

import pytest

from sweeper.driver import crash, outcome
from sweeper.driver.attempt import Attempt
from sweeper.driver.endings import Cause
from sweeper.driver.kinds import ReadyVariant
from sweeper.driver.kinds.built_in import BuiltInSetup
from sweeper.launchers.devices import Gpu, Slot
from sweeper.protocol import messages
from sweeper.protocol.checkpoints import SavedCheckpoint
from sweeper.protocol.folders import StudyFolder
from sweeper.protocol.spans import Span
from sweeper.sizing.estimate import Shape
from sweeper.spec import load_spec
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store.records import TrialRecord

MISTRAL_7B = Shape(
    parameters=7_241_732_096, trainable=41_943_040, quantizable=6_979_321_856, experts=0, adapts_experts=False,
    linear_inputs=1_245_184, widest=14336, hidden=4096, vocabulary=32000, layers=32, heads=32, encoder_decoder=False,
    eager_attention=False, unfused_activation=False, attention_dropout=False,
)  # fmt: skip


def setup_on(gib, longest=1024, **sections):
    slot = Slot("gpu:0", 1, (Gpu("0", "a", memory_bytes=gib * 2**30),))
    spec = load_spec({"model": {"name": "any/model", "dtype": "bf16"}, "data": {"train": __file__}, **sections})
    variant = ReadyVariant(
        key=PLAIN_KEY, label="", spec=spec, model_path=Path("model"), model_commit="commit", data_path=Path("tokens"),
        data_digest="digest", hidden_size=4096, examples=1000, longest=longest, shape=MISTRAL_7B,
    )  # fmt: skip
    return BuiltInSetup(spec, Path(), [slot], variants={variant.key: variant})


def fitted(setup, trial=None, others=()):
    trial = trial or TrialRecord(0, {})
    setup.fit(trial, setup.slots[0], others)
    return trial


@pytest.mark.parametrize(
    ("gib", "longest", "trials", "size", "checkpointed", "unpacked"),
    [
        (80, 1024, 1, 8, 0, True),
        (40, 1024, 1, 2, 0, True),  # dequantised weights take 13 GiB, and come before a larger micro-batch
        (24, 256, 1, 8, 0, False),  # they would fit, but only beside passes too small to be fast
        (24, 4096, 1, 1, 0.5, False),
        (12, 6000, 1, 1, 1, False),
        (80, 1024, 4, 1, 0, False),
    ],
)
def test_memory_goes_to_kept_activations_then_unpacked_weights_then_the_micro_batch(
    gib, longest, trials, size, checkpointed, unpacked
):
    # 4 GiB of weights, and about 6.5 GiB of activations for each 1,024 tokens.
    setup = setup_on(gib, longest)
    slot = replace(setup.slots[0], planned_trials=trials)
    trial = TrialRecord(0, {})
    setup.fit(trial, slot, [])
    request = setup.request(trial, slot, False)
    assert (request.micro_batch_size, request.checkpointed_share, request.unpacked) == (size, checkpointed, unpacked)
    assert request.activation_checkpointing == bool(checkpointed)


def test_running_out_of_memory_gives_them_up_in_the_other_order():
    setup = setup_on(40)
    trial = fitted(setup)
    endings = []
    for _ in range(5):
        trial.started = messages.Started(1, "none", False, MISTRAL_7B.trainable, "ddp", unpacked=trial.unpacked)
        endings.append(setup.out_of_memory(trial))
    assert [ending.sentence.rpartition("going on with ")[2] for ending in endings[:4]] == [
        "micro-batch 1",
        "its weights in 4 bits only",
        "activation checkpointing in 50% of its layers",
        "activation checkpointing in 100% of its layers",
    ]
    assert endings[4].state == "oom"


@pytest.mark.parametrize("has_loaded", [False, True])
def test_running_out_of_memory_beside_a_neighbour_costs_a_trial_neither_its_speed_nor_its_life(has_loaded):
    setup = setup_on(80)
    span = Span(host="here", devices="gpu:0", count=1, layout="ddp", start=0.0, end=1.0, most_neighbours=1)
    trial = fitted(setup, TrialRecord(0, {}, "running", attempts=1, spans=[span]))
    if has_loaded:
        trial.started = messages.Started(1, "none", False, MISTRAL_7B.trainable, "ddp")
    attempt = Attempt(setup.spec, StudyFolder(Path()), trial)
    attempt.folder.path.mkdir(parents=True)
    messages.write(attempt.folder.failure(0), messages.Failure(0, "memory", "CUDA out of memory", 0.0))
    outcome.conclude(setup, attempt)
    assert (trial.state, attempt.ending.cause, trial.micro_batch_size, trial.ran_out) == (
        "paused",
        Cause.CROWDED,
        8,
        False,
    )


def test_a_trial_that_ran_out_of_memory_takes_the_size_that_a_running_one_has_found_to_work():
    setup = setup_on(80)
    ahead = fitted(setup)
    behind = fitted(setup)
    for trial, times in ((ahead, 3), (behind, 1)):
        trial.started = messages.Started(1, "none", False, MISTRAL_7B.trainable, "ddp")
        assert [setup.out_of_memory(trial).state for _ in range(times)] == ["paused"] * times
    ahead.state = "running"
    assert fitted(setup, behind, [ahead]).micro_batch_size == 4  # it has not shown yet that 1 is enough
    ahead.points = 3
    assert fitted(setup, behind, [ahead]).micro_batch_size == fitted(setup, None, [ahead]).micro_batch_size == 1


def test_a_paged_optimiser_gets_a_worker_that_ends_with_its_trial():
    setup = setup_on(24, search={"optimizer": ["adamw_8bit", "paged_adamw_8bit"]})
    trials = [TrialRecord(0, {"optimizer": name}) for name in setup.spec.search["optimizer"]]
    assert [setup.request(trial, setup.slots[0], False).stay for trial in trials] == [True, False]


@pytest.mark.parametrize(
    ("checkpoint", "state"),
    [
        (None, "oom"),
        (SavedCheckpoint(path="checkpoint-9", progress=0.5, points=9, layout="ddp", seconds=0.0), "paused"),
    ],
)
def test_running_out_of_memory_while_loading_ends_only_a_trial_that_never_trained(checkpoint, state):
    setup = setup_on(24)
    span = Span(host="here", devices="gpu:0", count=1, layout="ddp", start=0.0, end=1.0)
    trial = TrialRecord(0, {}, "running", attempts=1, checkpoint=checkpoint, spans=[span])
    attempt = Attempt(setup.spec, StudyFolder(Path()), trial)
    attempt.folder.path.mkdir(parents=True)
    messages.write(attempt.folder.failure(0), messages.Failure(0, "memory", "CUDA out of memory", 0.0))
    outcome.conclude(setup, attempt)
    assert (trial.state, trial.checkpoint) == (state, checkpoint)
    assert attempt.ending.cause is {"oom": Cause.OUT_OF_MEMORY, "paused": Cause.KILLED}[state]
    assert "nf4" not in trial.reason  # it is in nf4 already


@pytest.mark.parametrize("code", [-11, -9])
def test_the_rank_that_died_first_is_blamed_and_not_the_peer_that_torchrun_killed(code):
    folder = StudyFolder(Path()).trial(0).attempt(1)
    folder.path.mkdir(parents=True)
    entry = "  rank      : {0} (local_rank: {0})\n  exitcode  : {1} (pid: 7)\n"
    folder.launcher_log.write_text(f"Failures:\n{entry.format(0, -9)}Root Cause:\n{entry.format(1, code)}")
    folder.exit_status.write_text("1")
    assert crash.of_ranks(folder, folder, False).message.startswith("rank 1 died of SIG")
