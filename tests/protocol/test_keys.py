"""What is on the wire and in the store is spelt as it was released, whatever the classes and fields are called."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from sweeper.protocol import messages
from sweeper.protocol.keys import Keyed
from sweeper.spec.variants import PLAIN_KEY
from sweeper.store.records import DriverRecord, StudyRecord, TrialRecord

MESSAGES = [
    (messages.Started, "started", "world_size wrapper packing trainable_parameters strategy unpacked"),
    (messages.Compilation, "compilation", "compiled refusal"),
    (messages.TrainStep, "step", "progress metrics examples"),
    (
        messages.Evaluation,
        "report",
        "progress metrics examples eval_tokens example_losses seconds details peak_memory_bytes",
    ),
    (messages.Baseline, "baseline", "metrics example_losses example_targets example_groups details"),
    (messages.Samples, "samples", "progress details"),
    (messages.Checkpoint, "checkpoint", "path progress cost weights unevaluated"),
    (messages.Leaving, "leaving", "progress"),
    (messages.Alive, "alive", ""),
    (messages.Progress, "progress", "stage share"),
    (messages.Finished, "finished", "outcome weights reason selected_at"),
    (messages.Decision, "verdict", "answered stop_at state reason pause park"),
    (messages.Successor, "successor", "attempt"),
    (messages.Failure, "failure", "rank kind message time"),
    (
        messages.Request,
        "request",
        "number params spec model_path data_path device world_size micro_batch_size activation_checkpointing "
        "short_of_memory measure_peak measure_baseline checkpoint stay seed metric judged_at resumable errand "
        "saved history workdir loss_sets fingerprints untuned selection checkpointed_share unpacked planned_trials "
        "trials_ahead most_seconds may_compile complete_at",
    ),
]
RECORDS = {
    StudyRecord: "name uid settings workdir trials identity created model_commit data baseline parent confirmation "
    "spare optuna_id distributions budget trials_from loss_sets scored_with untuned_asked "
    "variants faults eval_rows place defaults test data_warnings homes written_limits full_group_size",
    TrialRecord: "number params state reason error retry_of stands_for seed overrides optuna_id value selected_at "
    "history eval_tokens eval_seconds progress points latest peak_memory_bytes seconds lost_seconds spans attempts "
    "owner worker events_read finished started checkpoint kills killed_at stop_requested world_size micro_batch_size "
    "activation_checkpointing hardware ran_out enqueued parked parked_at lost_progress may_redo cut_at optuna_attrs "
    "variant weight checkpointed_share unpacked compiled crashed_compiled",
    DriverRecord: "id host machine pid born expires stop_requested job store_file folder",
}


def named(keys):
    return {key: f"the {key}" for key in keys.split()}


REQUEST_PARTS = {
    "errand": named("weights split quantization into dtype is_merged with_answers"),
    "saved": named("path progress cost weights unevaluated points layout seconds"),
    "history": [{"progress": 0.5, "eval_loss": None}],
    "selection": named("direction limits"),
}


@pytest.mark.parametrize(("kind", "name", "keys"), MESSAGES)
def test_a_message_is_read_and_written_under_its_released_names(kind, name, keys):
    body = {"version": 1, "type": name} | named(keys)
    if kind is messages.Request:
        body |= REQUEST_PARTS
    Path("message.json").write_text(json.dumps(body))
    assert json.loads(messages.encode(messages.read(Path("message.json"), kind))) == body


def test_a_request_to_score_the_untuned_model_names_no_weights_and_no_other_settings():
    request = messages.Request(0, {}, tool=messages.ScoringTask(split="test"))
    assert json.loads(messages.encode(request))["errand"] == {"weights": None, "split": "test"}


def stored(kind):
    """Returns a document of that kind with all of its parts."""
    point = {"progress": 0.5, "eval_loss": None}
    span = named("host devices count layout start end reports seat most_neighbours shared_seconds")
    variant = named("place cost weight identity parameters loss_sets defaults model_commit settings label data")
    variant["data_warnings"] = [named("text public")]
    finalists = [named("number seeds scores diverged mean interval")]
    parts = {
        StudyRecord: {
            "variants": {"new": variant, "measured": variant | named("baseline untuned_asked")},
            "data_warnings": [named("text public")],
            "test": named("trial weights digest scored_with examples metrics baseline gain_interval"),
            "confirmation": named("choice tied") | {"finalists": finalists} | named("test weights"),
        },
        TrialRecord: {
            "history": [point],
            "spans": [span, span | named("ready heard leaving") | {"ending": {"progress": 1, "evaluation": point}}],
            "started": named("world_size wrapper packing trainable_parameters strategy unpacked"),
            "finished": named("outcome weights reason selected_at"),
            "checkpoint": named("path progress cost weights unevaluated points layout seconds bytes"),
        },
        DriverRecord: {},
    }
    return named(RECORDS[kind]) | parts[kind]


@pytest.mark.parametrize("kind", RECORDS)
def test_a_record_is_read_and_written_under_its_released_keys(kind):
    body = stored(kind)
    assert kind.loads(json.dumps(body | {"of a later release": 1})).dumps() == json.dumps(body)


def test_a_plain_studys_one_variant_is_stored_in_the_study_itself_and_under_an_empty_key():
    body = stored(StudyRecord) | {"variants": {}, "place": None}
    study = StudyRecord.loads(json.dumps(body))
    trial = TrialRecord.loads(json.dumps(stored(TrialRecord) | {"variant": ""}))
    (variant,) = study.variants
    assert trial.variant == variant.key == PLAIN_KEY and study.variant(trial.variant) is variant
    assert (variant.baseline, variant.identity) == ("the baseline", "the identity")
    variant.data = "other tokens"
    assert json.loads(study.dumps()) == body | {"data": "other tokens"}
    assert json.loads(trial.dumps())["variant"] == ""


def test_a_field_cannot_be_renamed_without_saying_which_key_it_keeps():
    with pytest.raises(TypeError, match="new, old"):

        class Forgetful(Keyed, keys="old"):
            new: int

    @dataclass
    class Renamed(Keyed, keys="old:new"):
        new: int

    assert Renamed.from_json({"old": 3}).new == 3 and Renamed(4).to_json() == {"old": 4}
