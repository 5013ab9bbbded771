"""A trial that is parked and promoted ends with the weights of one that never stopped."""

from pathlib import Path

import pytest
from pytest import approx
from safetensors.torch import load_file

import sweeper
from sweeper.search.auto import policy
from tests.support import reference, tiny
from tests.support.search import park_at_every_evaluation


@pytest.mark.parametrize(
    "resources",
    [
        tiny.on_ranks(1),
        pytest.param(tiny.on_ranks(2), marks=pytest.mark.recipes),
        pytest.param({"devices": "cpu:2"}, marks=pytest.mark.recipes),
    ],
    ids=["one rank", "two ranks", "two slots"],
)
def test_a_parked_qlora_trial_equals_an_uninterrupted_one(models, monkeypatch, resources):
    rows, search = tiny.write_jsonl("rows.jsonl", tiny.pairs(42)), {"lora_r": [2, 4, 8]}
    train, sweep = {"epochs": 2, "lora_dropout": 0.1}, {"sampler": "grid", "select": "best"}
    spec = tiny.spec_for(models("mistral"), rows, search=search, train=train, sweep=sweep, resources=resources)
    straight = sweeper.run(spec).trials()
    park_at_every_evaluation(monkeypatch)
    study = sweeper.run(spec, overrides={"study": "parked", "sweep.pruner": "auto"})

    for ours, theirs in zip(study.trials(), straight, strict=True):
        assert (ours.state, ours.attempts, theirs.attempts) == ("complete", 4, 1)
        assert ours.history == [approx(point, abs=1e-6) for point in theirs.history]
        weights, expected = (load_file(Path(trial.weights, "adapter_model.safetensors")) for trial in (ours, theirs))
        assert max((weights[name] - expected[name]).abs().max() for name in expected) <= 1e-6
    assert study.status()["spent"] == approx(3) and not list(Path("sweeps/parked").rglob("checkpoint-*"))
    workers = {trial.worker for trial in study.snapshot().trials}
    assert len(workers) <= 2  # they stayed loaded


@pytest.mark.integration
def test_a_parked_trial_keeps_one_checkpoint_and_its_best_weights_which_plan_counts(models, monkeypatch):
    park_at_every_evaluation(monkeypatch)
    spec = tiny.spec_for(
        models("mistral"),
        tiny.write_jsonl("rows.jsonl", tiny.pairs(42)),
        data={"max_train_examples": 7},
        train={"epochs": 48, "learning_rate": 2e-2},
        search={"weight_decay": [0.0, 0.01]},
        sweep={"pruner": "auto", "select": "best"},
    )
    on_disk, turn = [], policy.promoted

    def looks(*arguments):
        on_disk.append(list(Path("sweeps/tiny/trials").glob("0/*/checkpoint-*")))
        return turn(*arguments)

    monkeypatch.setattr(policy, "promoted", looks)
    study = sweeper.run(spec)
    first = study.trial(0)
    assert first.attempts == 4 and max(map(len, on_disk)) == 1
    assert first.selected_at < 0.5 and reference.reloaded_score(study, first) == approx(first.value, abs=1e-4)

    trained = sum(weight.numel() for weight in load_file(Path(first.weights, "adapter_model.safetensors")).values())
    assert sweeper.plan(spec)["parked_bytes"] == 4 * 4 * trained  # of the two trials, one at most waits for long
