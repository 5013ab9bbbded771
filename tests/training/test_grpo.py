"""GRPO learns what TRL's GRPOTrainer does from the same answers, and keeps every promise."""

from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.support import grpo, reference, tiny
from tests.support.search import park_at_every_evaluation

SLOW = pytest.mark.objectives
RATE = 0.05
# Under plain SGD, a weight has moved by the learning rate times its gradients.
PLAIN = {"optimizer": "sgd", "lr_scheduler": "constant", "max_grad_norm": 0.0, "learning_rate": RATE}
TRLS_NAMES = {
    "train_loss": "loss",
    "train/rewards/told": "rewards/evens/mean",
    "train/rewards/length": "rewards/length/mean",
    "train/reward": "reward",
    "train/answer_length": "completions/mean_length",
    "train/cut_off": "completions/clipped_ratio",
    "train/entropy": "entropy",
    "train/kl": "kl",
}


def largest_gap(weights, others):
    assert weights.keys() == others.keys()
    return max(float((weights[name] - others[name]).abs().max()) for name in weights)


def assert_reports_what_trl_does(study, trial, log):
    for ours, theirs in zip(grpo.steps_of(study, trial.number), log, strict=True):
        expected = {name: theirs[key] for name, key in TRLS_NAMES.items() if key in theirs}
        assert {name: ours[name] for name in expected} == approx(expected, abs=1e-5)


@SLOW
@pytest.mark.parametrize("ranks", [1, 3])
def test_losses_and_gradients_are_trls_for_both_losses_with_and_without_beta(talker, ranks):
    search = {"grpo_loss": ["dapo", "dr_grpo"], "beta": [0.0, 0.5]}
    resources = tiny.on_ranks(ranks, **({"micro_batch_size": 2} if ranks > 1 else {}))
    sweep = {"sampler": "grid", "keep_top": 4}
    sections = {"model": {"quantization": "none"}, "train": PLAIN | {"temperature": 0.8}, "sweep": sweep}
    study = sweeper.run(grpo.spec_for(talker, search=search, resources=resources, **sections))
    assert len(study.trials()) == 4
    for trial in study.trials():
        expected, log = grpo.trained_by_trl(study, trial)
        weights = grpo.weights_of(trial)
        assert largest_gap(weights, expected) / RATE < 1e-5
        assert max(weights[name].abs().max() for name in weights if "lora_B" in name) / RATE > 1e-2
        assert_reports_what_trl_does(study, trial, log)
        steps = grpo.steps_of(study, trial.number)
        assert steps[0]["train/kl"] < 1e-8 < 1e-4 < steps[-1]["train/kl"]
        # The cases that a shortcut could get wrong did come up.
        assert all(any(0 < step[name] < 1 for step in steps) for name in ("train/no_signal", "train/cut_off"))
    groups = [group for trial in range(4) for group in grpo.sampled(study, trial).values()]
    assert any(ids[0] % 14 == 0 for group in groups for ids in group)  # with no reward at all


@SLOW
def test_full_fine_tuning_on_two_ranks_is_trls_also_when_a_rank_has_no_prompt(talker):
    train = PLAIN | {"method": "full", "batch_size": 1, "max_steps": 5}
    spec = grpo.spec_for(talker, train=train, resources=tiny.on_ranks(2, micro_batch_size=1))
    del spec["train"]["lora_r"]
    study = sweeper.run(spec)
    expected, log = grpo.trained_by_trl(study, study.best())
    assert largest_gap(grpo.weights_of(study.best()), expected) / RATE < 1e-5
    assert_reports_what_trl_does(study, study.best(), log)
    assert {step["train/no_signal"] for step in grpo.steps_of(study)} == {0, 1}


@SLOW
def test_after_an_earlier_study_the_reference_is_that_studys_model(talker):
    import peft

    plain = {"quantization": "none"}
    first = sweeper.run(grpo.spec_for(talker, model=plain, train={"learning_rate": 0.02}, study="first")).best()
    study = sweeper.run(grpo.spec_for(talker, model=plain | {"adapter": first.weights}, train=PLAIN | {"beta": 0.5}))
    merged = peft.PeftModel.from_pretrained(reference.load_base(study.spec), first.weights).merge_and_unload()
    _, log = grpo.trained_by_trl(study, study.best(), base=merged)
    assert_reports_what_trl_does(study, study.best(), log)
    assert log[-1]["kl"] > 1e-4 and study.status()["baseline"]["reward"] == approx(first.value)


@SLOW
def test_qlora_samples_the_same_answers_on_any_ranks_and_micro_batches(talker):
    spec = grpo.spec_for(talker, train={"beta": 0.1})
    alone = sweeper.run(spec)
    split_up = tiny.on_ranks(2, micro_batch_size=2, packing=False, activation_checkpointing=True, max_memory="20GiB")
    shared = sweeper.run(spec | {"study": "two", "resources": split_up})
    groups = grpo.sampled(alone)
    assert groups == grpo.sampled(shared) and len(groups) == 12 and alone.spec.model.quantization == "nf4"
    assert len({str(group) for group in groups.values()}) == 12
    assert largest_gap(grpo.weights_of(alone.best()), grpo.weights_of(shared.best())) < 1e-4


def result_of(trial):
    return trial.history, Path(trial.weights, "adapter_model.safetensors").read_bytes()


@SLOW
def test_a_parked_trial_ends_with_the_weights_of_an_uninterrupted_one(talker, monkeypatch):
    sweep = {"sampler": "grid", "evaluate_at": [0.5]}
    spec = grpo.spec_for(talker, search={"group_size": [2, 4]}, train={"max_steps": 4}, sweep=sweep)
    straight = sweeper.run(spec)
    park_at_every_evaluation(monkeypatch)
    parked = sweeper.run(spec, overrides={"study": "parked", "sweep.pruner": "auto"})
    assert [trial.attempts for trial in parked.trials()] == [2, 2]
    assert list(map(result_of, parked.trials())) == list(map(result_of, straight.trials()))
    assert parked.status()["spent"] == approx(1 + 2 / 4)  # the smaller group costs half


MISHAPS = """
import os, psutil
from pathlib import Path
sound = told

def told(completion_ids, number, trainer_state, **kwargs):
    if trainer_state.global_step == 3 and Path("kill").exists():
        Path("kill").unlink(missing_ok=True)
        psutil.Process().parent().parent().kill()  # the rank
    if trainer_state.global_step == 2 and Path("broken").exists() and int(Path("broken").read_text()) in number:
        raise ValueError("the checker is down")
    return sound(completion_ids, number, trainer_state)
"""


@pytest.mark.faults
def test_a_trial_whose_reward_fails_on_one_rank_and_which_is_then_killed_ends_bit_equal(talker):
    sections = {"train": {"max_steps": 5, "lora_dropout": 0.1}, "resources": tiny.on_ranks(2)}
    spec = grpo.spec_for(talker, None, grpo.REWARDS + MISHAPS, **sections)
    whole = sweeper.run(spec | {"study": "whole"})
    row = max(row for step, row in grpo.sampled(whole) if step == 2)
    Path("broken").write_text(str(row))
    with pytest.raises(
        sweeper.RunError, match=rf"(?s)rewards.py:told.*the checker is down.*rows.jsonl:{row + 1}, with"
    ):
        sweeper.run(spec)
    assert sweeper.open_study("tiny").trial(0).progress == approx(2 / 5)  # no step is lost

    Path("broken").rename("kill")
    study = sweeper.run(spec)
    assert study.best().attempts == 3 and result_of(study.best()) == result_of(whole.best())
