"""The settings of `objective: grpo`, and what `check` refuses of them."""

import pytest

from sweeper import InputError
from sweeper.spec.loading import as_written, load_with_folder

METRICS = {"solved": {"kind": "math"}, "slips": {"scorer": "checks.py:slips", "direction": "minimize"}}


def load(train=None, overrides=(), **sections):
    spec = {"model": {"name": "acme/base"}, "data": {"train": "rows.jsonl"}, "metrics": METRICS}
    spec["train"] = {"objective": "grpo", "rewards": {"solved": 1}} | (train or {})
    for name, section in sections.items():
        spec[name] = spec.get(name, {}) | section
    return load_with_folder(spec, overrides, inputs=False)[0]


def test_the_defaults_are_trls_and_trials_are_ranked_by_the_weighted_sum():
    spec = load({"rewards": {"solved": 1, "json_valid": 0.2}})
    train = spec.train
    assert (train.group_size, train.temperature, train.beta, train.grpo_loss) == (8, 1, 0, "dapo")
    assert (spec.sweep.metric, spec.sweep.direction) == ("reward", "maximize")
    parts = {name: (part.measure.kind, part.weight) for name, part in spec.measures["reward"].parts.items()}
    assert parts == {"solved": ("math", 1), "json_valid": ("json_valid", 0.2)} and "json_valid" in spec.measures


@pytest.mark.parametrize(
    ("rewards", "metric", "expected"),
    [
        (None, "solved", {"solved": 1}),
        (None, "slips", {"slips": -1}),
        ("solved", "reward", {"solved": 1}),
        (["solved", "slips"], "solved", {"solved": 1, "slips": -1}),
    ],
)
def test_rewards_default_to_the_studys_metric_and_a_bare_name_goes_its_metrics_way(rewards, metric, expected):
    assert load({"rewards": rewards}, sweep={"metric": metric}).train.rewards == expected


def test_set_changes_or_removes_one_reward():
    changes = ["train.rewards.chrf=0.01", "train.rewards.solved=null"]
    assert load(overrides=changes).train.rewards == {"chrf": 0.01}


@pytest.mark.parametrize("sections", [{}, {"train": {"beta": 0.1}}, {"search": {"beta": [0, 0.1]}}])
def test_a_stored_spec_is_read_back_as_it_was_though_dpos_beta_has_another_default(sections):
    spec = load(**sections)
    assert load_with_folder(as_written(spec), inputs=False)[0].train == spec.train


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"rewards": None}}, "needs a reward .* rewards: {solved: 1}"),
        ({"train": {"rewards": {"solved": 0}}}, "needs a reward whose weight is not 0"),
        ({"train": {"rewards": {"solvd": 1}}}, "solvd is no metric. Did you mean solved"),
        ({"train": {"rewards": {"eval_loss": -1}}}, "does not score an answer"),
        ({"train": {"rewards": {"slips": 2}}}, "would train for the opposite. Write -2"),
        ({"train": {"group_size": 1}}, "group_size"),
        ({"train": {"temperature": 0}}, "temperature"),
        ({"train": {"method": "full", "beta": 0.1}}, "beta needs the untuned model"),
        ({"train": {"neftune_noise_alpha": 5}}, "NEFTune"),
        ({"train": {"objective": "sft"}}, "rewards has no effect with objective: sft"),
        ({"train": {"objective": "sft"}, "metrics": {"a": {"reward": "a.py:f"}}}, "needs train.objective: grpo"),
        ({"metrics": {"a": {"reward": "a.py:f", "scorer": "a.py:f"}}}, "has reward, which has no effect"),
        ({"metrics": {"reward": {"reward": "a.py:f"}}}, "reports reward itself"),
        ({"search": {"rewards": [{"solved": 1}, {"solved": 2}]}}, "rewards"),
        ({"sweep": {"metric": "train/reward"}}, "its scale changes with the temperature"),
        ({"resources": {"strategy": "zero3"}}, "cannot run under zero3"),
        ({"resources": {"compile": True}}, "no compiled layers"),
        ({"model": {"quantization": "int8"}}, "Use nf4"),
        ({"data": {"too_long": "truncate"}}, "another question"),
        ({"data": {"max_completion_length": 9}}, "Write sweep.generation.max_new_tokens"),
    ],
)
def test_what_cannot_work_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        load(**sections)


def test_only_grpo_takes_a_beta_of_0():
    spec = {"model": {"name": "acme/base"}, "data": {"train": "rows.jsonl"}, "train": {"objective": "dpo", "beta": 0}}
    with pytest.raises(InputError, match="beta must be greater than 0"):
        load_with_folder(spec, inputs=False)
