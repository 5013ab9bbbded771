"""Real QLoRA trials on a tiny Mistral, checked against a plain one-example-at-a-time computation."""

import json
import math
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.support import reference, tiny
from tests.support.commands import events

POINTS = [
    {"learning_rate": 5e-3, "weight_decay": 0.0, "lora_r": 4, "batch_size": 7},
    {"learning_rate": 1e-2, "weight_decay": 0.0, "lora_r": 4, "batch_size": 7},
    {"learning_rate": 5e-3, "weight_decay": 5.0, "lora_r": 4, "batch_size": 7},
    {"learning_rate": 5e-3, "weight_decay": 0.0, "lora_r": 8, "batch_size": 7},
    {"learning_rate": 5e-3, "weight_decay": 0.0, "lora_r": 4, "batch_size": 3},
]
CHANGES = [
    {},
    {"lora_alpha": "2r"},
    {"epochs": 1.6},
    {"target_modules": ["q_proj", "v_proj"]},
    {"target_modules": r".*\.mlp\.up_proj"},
    {"use_rslora": True},
    {"use_dora": True},
    {"optimizer": "sgd"},
    {"lr_scheduler": "linear"},
    {"warmup_ratio": 0.5},
    {"max_grad_norm": 0.0},
]


def run_points(model, points, output_dir="sweeps", **sections):
    """Tries each point in turn, on 29 training and 13 eval examples."""
    Path(output_dir).mkdir(exist_ok=True)
    search = {name: [] for name in points[0]}
    for name, choices in search.items():
        choices += [
            point[name] for index, point in enumerate(points) if point[name] not in [p[name] for p in points[:index]]
        ]
    sections["sweep"] = {"start_from": points, "trials": len(points), "keep_top": 99} | sections.get("sweep", {})
    data = tiny.write_jsonl(Path(output_dir) / "rows.jsonl", tiny.pairs(42))
    return sweeper.run(tiny.spec_for(model, data, search=search, output_dir=str(output_dir), **sections), quiet=True)


@pytest.fixture(scope="module")
def study(models, tmp_path_factory):
    return run_points(models("mistral"), POINTS, tmp_path_factory.mktemp("scores"))


@pytest.fixture(scope="module")
def expected(study):
    return reference.trained_score(study, POINTS[0])


def test_a_score_is_what_the_reloaded_adapter_gives_one_example_at_a_time(study):
    targets = sum(label != -100 for example in reference.examples_of(study, "eval") for label in example["labels"])
    assert [trial.state for trial in study.trials()] == ["complete"] * len(POINTS)
    for trial in study.trials():
        assert trial.eval_loss == approx(reference.reloaded_score(study, trial), abs=1e-4)
        assert (trial.value, trial.eval_tokens) == (trial.eval_loss, targets)
        assert trial.perplexity == approx(math.exp(trial.eval_loss))


def test_the_untuned_loss_is_measured_once(study):
    untuned = reference.score(reference.load_base(study.spec), reference.examples_of(study, "eval"))
    assert study.verdict()["baseline"]["eval_loss"] == approx(untuned, abs=1e-4)
    heard = [
        event["type"] for number in range(len(POINTS)) for event in events(study.record().folder.trial(number).path)
    ]
    assert heard.count("baseline") == 1


def test_each_sampled_value_reaches_the_optimiser_or_the_adapter(study):
    scores = [reference.trained_score(study, point) for point in POINTS]
    assert all(abs(score - scores[0]) > 1e-3 for score in scores[1:])  # or ignoring a value would pass
    assert [trial.eval_loss for trial in study.trials()] == approx(scores, abs=1e-4)
    ranks = [json.loads(Path(trial.weights, "adapter_config.json").read_text())["r"] for trial in study.trials()]
    assert ranks == [point["lora_r"] for point in POINTS]


@pytest.mark.integration
def test_every_other_train_setting_can_be_searched_and_takes_effect(models):
    first = {"lora_alpha": 32, "epochs": 1, "target_modules": "all-linear", "use_rslora": False, "use_dora": False}
    first |= {"optimizer": "adamw_torch_fused", "lr_scheduler": "cosine", "warmup_ratio": 0.05, "max_grad_norm": 1.0}
    points = [first | change for change in CHANGES]
    study = run_points(models("mistral"), points, train={"lora_r": 4})
    scores = [reference.trained_score(study, point) for point in points]
    assert all(abs(score - scores[0]) > 3e-4 for score in scores[1:])
    assert [trial.eval_loss for trial in study.trials()] == approx(scores, abs=1e-4)


@pytest.mark.parametrize(
    ("resources", "evaluate_at"),
    [
        pytest.param(tiny.on_ranks(3, micro_batch_size=2), [0.3, 0.6], marks=pytest.mark.integration),
        (tiny.on_ranks(1, micro_batch_size=1, activation_checkpointing=True, reuse_workers=False), [1.0]),
        (tiny.on_ranks(2, micro_batch_size=3, packing=True, activation_checkpointing=True), [0.5]),
    ],
    ids=["3 ranks, micro-batch 2", "micro-batch 1, checkpointing", "2 ranks, packed"],
)
def test_the_score_is_the_same_for_any_ranks_micro_batch_and_evaluations(models, expected, resources, evaluate_at):
    resources = {"packing": False} | resources
    study = run_points(models("mistral"), POINTS[:1], resources=resources, sweep={"evaluate_at": evaluate_at})
    trial, ranks = study.best(), resources["devices_per_trial"]
    assert trial.eval_loss == approx(expected, abs=1e-4)
    assert (trial.world_size, trial.packing) == (ranks, resources["packing"])
    padded = not resources["packing"] and resources.get("micro_batch_size") != 1
    assert (trial.raw_tokens_per_second > 1.02 * trial.tokens_per_second) == padded


def test_trials_are_evaluated_at_the_first_step_at_or_past_each_fraction(study):
    by_sevens, by_threes = ([round(point["progress"] * 29) for point in study.trials()[n].history] for n in (0, 4))
    assert by_sevens == [7, 14, 21, 29]  # 1/8, 1/4 and 1/2 of 29 are 3.6, 7.25 and 14.5
    assert by_threes == [6, 9, 15, 29]


def test_a_trial_reports_its_speed_and_memory(study):
    trial = study.trials()[0]
    assert trial.raw_tokens_per_second >= trial.tokens_per_second > 0
    assert 10**8 < trial.peak_memory_bytes < 10**10


@pytest.mark.integration
def test_the_best_weights_outlive_the_checkpoints_and_steps_that_follow_them(models):
    # Not Adam: at a rate that overfits, it turns the rounding of a gradient near zero into a whole step.
    points, data = [{"learning_rate": 0.5, "epochs": 12, "optimizer": "sgd"}], {"max_train_examples": 7}
    sweep = {"select": "best", "checkpoint_every": "0.001s"}
    study = run_points(models("mistral"), points, sweep=sweep, data=data)
    trial = study.best()
    assert trial.selected_at < 1  # seven examples, twelve times over, overfit
    assert trial.value == min(point["eval_loss"] for point in trial.history)
    assert reference.reloaded_score(study, trial) == approx(trial.value, abs=1e-4)
    assert trial.history[-1]["eval_loss"] == approx(reference.trained_score(study, points[0]), abs=1e-4)


@pytest.mark.integration
def test_two_ranks_stop_together_when_pruned_or_diverged_and_the_next_trial_is_unharmed(models, expected):
    points = [POINTS[0] | {"learning_rate": rate} for rate in (4e-3, 1e-7, 1e30, 5e-3)]
    sweep = {"pruner": "halving", "keep_top": 1}
    study = run_points(models("mistral"), points, sweep=sweep, resources=tiny.on_ranks(2))
    trials = study.trials()
    assert [trial.state for trial in trials] == ["complete", "pruned", "diverged", "complete"]
    assert trials[1].progress < 1 and trials[2].value is None
    assert trials[3].eval_loss == approx(expected, abs=1e-4)
    assert [path.parent.name for path in Path("sweeps/tiny/trials").glob("**/weights*")] == [str(study.best().number)]


@pytest.mark.integration
def test_a_misspelt_layer_is_refused_before_any_trial(models):
    with pytest.raises(sweeper.InputError, match=r"v_prj matches no layer.* v_proj"):
        run_points(models("mistral"), [{"target_modules": "q_proj"}, {"target_modules": ["q_proj", "v_prj"]}])
    assert not Path("sweeps/tiny/trials").exists()


def test_a_trial_that_fails_gives_the_ranks_own_error(tmp_path):
    model = tiny.build_model("mistral", tmp_path / "model")
    Path(model, "model.safetensors").write_bytes(b"torn")
    with pytest.raises(sweeper.RunError, match="No trial completed"):
        run_points(model, POINTS[:1])
    error = sweeper.open_study("tiny").trials()[0].error
    assert "SafetensorError" in error and "rank-0.log" in error


@pytest.mark.integration
def test_a_trial_that_overfits_completes_early_with_its_best_weights(models):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    spec = tiny.spec_for(models("mistral"), rows, data={"max_train_examples": 7}, train={"epochs": 48})
    spec |= {"search": {"weight_decay": [0.0, 0.01, 0.02]}, "sweep": {}}
    study = sweeper.run(spec, overrides=["train.learning_rate=1e-2"])
    early = [trial for trial in study.trials() if trial.state == "complete" and trial.progress < 1]
    assert early and "ended early" in study.logs(early[0].number) and early[0].selected_at < early[0].progress
    assert early[0].eval_loss == approx(reference.reloaded_score(study, early[0]), abs=1e-4)


@pytest.mark.integration
def test_a_trial_is_not_pruned_before_it_has_taken_a_real_step(models):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    search = {"batch_size": [2, 8, 9]}  # with 8 or 9, the first evaluation follows the one step of warm-up
    sweep = {"pruner": "halving", "start_from": [{"batch_size": 2}]}
    first, *others = sweeper.run(tiny.spec_for(models("mistral"), rows, search=search, sweep=sweep)).trials()
    assert all(trial.history[0]["eval_loss"] > first.history[0]["eval_loss"] for trial in others)
    assert all(len(trial.history) > 1 for trial in others)


@pytest.mark.integration
def test_max_steps_whole_modules_and_neftune_are_as_in_transformers_and_peft(models):
    from safetensors.torch import load_file

    train = {"max_steps": 7, "modules_to_save": ["lm_head", "o_proj"]}
    study = run_points(models("mistral"), [{"neftune_noise_alpha": alpha} for alpha in (50.0, 0.0)], train=train)
    noisy, plain = study.trials()
    steps = [event["examples"] for event in events("sweeps/tiny/trials/1") if event["type"] == "step"]
    assert steps == [7, 14, 21, 28, 29, 36, 43] and abs(noisy.eval_loss - plain.eval_loss) > 1e-3
    assert plain.eval_loss == approx(reference.trained_score(study, {"epochs": 43 / 29}), abs=1e-4)
    assert noisy.eval_loss == approx(reference.reloaded_score(study, noisy), abs=1e-4)
    whole = {
        name.split(".")[-2] for name in load_file(f"{plain.weights}/adapter_model.safetensors") if "lora" not in name
    }
    assert whole == {"lm_head", "o_proj"}
    with pytest.raises(sweeper.InputError, match="unequal data"):
        run_points(models("mistral"), [{"batch_size": 2}, {"batch_size": 4}], train=train)
