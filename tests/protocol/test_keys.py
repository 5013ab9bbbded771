"""What is on the wire and in the store is spelt as it was released, whatever the classes and fields are called."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from sweeper.protocol import messages
from sweeper.protocol.keys import Keyed
from sweeper.store.records import DriverRecord, StudyRecord, TrialRecord

MESSAGES = [
    (messages.Started, "started", "world_size wrapper packing trainable_parameters strategy"),
    (messages.TrainStep, "step", "progress metrics examples"),
    (messages.Evaluation, "report", "progress metrics examples eval_tokens example_losses seconds details"),
    (messages.Baseline, "baseline", "metrics example_losses example_targets example_groups details"),
    (messages.Samples, "samples", "progress details"),
    (messages.Checkpoint, "checkpoint", "path progress cost weights unevaluated"),
    (messages.Leaving, "leaving", "progress"),
    (messages.Alive, "alive", ""),
    (messages.Finished, "finished", "outcome weights reason selected_at"),
    (messages.Decision, "verdict", "answered stop_at state reason pause park"),
    (messages.Successor, "successor", "attempt"),
    (messages.Failure, "failure", "rank kind message time"),
    (
        messages.Request,
        "request",
        "number params spec model_path data_path device world_size micro_batch_size activation_checkpointing "
        "short_of_memory measure_peak measure_baseline checkpoint stay seed metric judged_at resumable errand "
        "saved history workdir loss_sets fingerprints untuned selection",
    ),
]
RECORDS = {
    StudyRecord: "name uid settings workdir trials identity created model_commit data baseline parent confirmation "
    "spare optuna_id distributions budget trials_from loss_sets scored_with untuned_asked "
    "variants faults eval_rows place defaults test data_warnings homes written_limits",
    TrialRecord: "number params state reason error retry_of stands_for seed overrides optuna_id value selected_at "
    "history eval_tokens eval_seconds progress points latest peak_memory_bytes seconds lost_seconds spans attempts "
    "owner worker events_read finished started checkpoint kills killed_at stop_requested world_size micro_batch_size "
    "activation_checkpointing hardware ran_out enqueued parked parked_at lost_progress may_redo cut_at optuna_attrs "
    "variant weight",
    DriverRecord: "id host machine pid born expires stop_requested job store_file folder",
}


@pytest.mark.parametrize(("kind", "name", "keys"), MESSAGES)
def test_a_message_is_read_and_written_under_its_released_names(kind, name, keys):
    body = {"version": 1, "type": name} | {key: f"the {key}" for key in keys.split()}
    Path("message.json").write_text(json.dumps(body))
    assert json.loads(messages.encode(messages.read(Path("message.json"), kind))) == body


@pytest.mark.parametrize("kind", RECORDS)
def test_a_record_is_read_and_written_under_its_released_keys(kind):
    body = {key: f"the {key}" for key in RECORDS[kind].split()}
    assert json.loads(kind.loads(json.dumps(body | {"of a later release": 1})).dumps()) == body


def test_a_field_cannot_be_renamed_without_saying_which_key_it_keeps():
    with pytest.raises(TypeError, match="new, old"):

        class Forgetful(Keyed, keys="old"):
            new: int

    @dataclass
    class Renamed(Keyed, keys="old:new"):
        new: int

    assert Renamed.from_json({"old": 3}).new == 3 and Renamed(4).to_json() == {"old": 4}
