"""DPO, ORPO and each kind of head learn what their libraries' own trainers do, and keep every promise."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from safetensors.torch import load_file

import sweeper
from sweeper.search.auto import policy
from tests.support import objectives, reference, tiny
from tests.support.commands import cli, cli_json, events, write_spec
from tests.support.search import park_at_every_evaluation
from tests.training.test_strategies import allow_cpu_fsdp

SLOW = pytest.mark.objectives
PLAIN = {"optimizer": "sgd", "lr_scheduler": "constant", "max_grad_norm": 0.0, "learning_rate": 0.02, "lora_r": 4}


def with_head(models, objective):
    """Saved with its head, so that the library's trainer starts from the same one."""
    import transformers

    count = 1 if objective in ("reward", "regression") else 3
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models("mistral"), num_labels=count)
    if objective == "regression":  # or plain SGD would diverge on a squared error
        model.model.norm.weight.data *= 0.2
    model.save_pretrained("base")
    tiny.build_tokenizer("mistral").save_pretrained("base")
    return str(Path("base").absolute())


def assert_has_its_scores(study, trial, tolerance=1e-4):
    expected, found = objectives.scores(study, reference.reload(study, trial)), objectives.stored_scores(trial)
    assert found.pop("perplexity", 0) == approx(expected.pop("perplexity", 0), rel=tolerance)
    assert found == approx(expected, abs=tolerance, rel=tolerance if expected["eval_loss"] > 100 else 0)


@pytest.mark.parametrize(
    ("objective", "ranks"),
    [
        ("dpo", 1),
        *(pytest.param(name, 1, marks=SLOW) for name in ("multilabel", "regression")),
        *(pytest.param(name, 3, marks=SLOW) for name in ("dpo", "orpo", "reward")),
        *(pytest.param(name, 3, marks=SLOW) for name in ("classification", "multilabel", "regression")),
    ],
)
def test_losses_gradients_and_scores_are_the_librarys_with_an_uneven_last_step(models, objective, ranks):
    base = models("mistral") if "po" in objective else with_head(models, objective)
    search = {"dpo_loss": ["sigmoid", "ipo"]} if objective == "dpo" else {}
    rows = objectives.rows_for(objective)
    if objective in ("classification", "multilabel"):
        search = {"class_weights": ["none", "balanced"]}
    if objective == "classification":
        rows = [row | {"label": "fox"} if number % 2 else row for number, row in enumerate(rows)]
    sections = {"model": {"quantization": "none"}, "train": PLAIN | ({"beta": 0.4} if "po" in objective else {})}
    resources = tiny.on_ranks(ranks, **({"micro_batch_size": 2} if ranks > 1 else {}))
    study = sweeper.run(objectives.spec_for(base, objective, rows, search=search, resources=resources, **sections))
    assert len(reference.examples_of(study, "train")) % 7 == 1  # so two of three ranks have nothing in the last step
    for trial in study.trials():
        expected, losses = objectives.trained_by_library(study, trial.params)
        steps = [event for event in events(f"sweeps/tiny/trials/{trial.number}") if event["type"] == "step"]
        assert [step["metrics"]["train_loss"] for step in steps] == approx(losses, abs=1e-5)
        # Under plain SGD, a weight has moved by the learning rate times its gradients.
        weights = load_file(Path(trial.weights, "adapter_model.safetensors"))
        assert weights.keys() == expected.keys()
        if objective == "regression":  # it is saved in the labels' unit
            labels = np.array([example["labels"] for example in reference.examples_of(study, "train")])
            weights["base_model.model.score.weight"] /= np.sqrt(np.mean(labels**2))
        assert max((weights[name] - expected[name]).abs().max() for name in weights) / 0.02 < 1e-5
        assert max(weights[name].abs().max() for name in weights if "lora_B" in name) / 0.02 > 1e-2
        assert_has_its_scores(study, trial)
    if objective == "dpo":
        with study.store.change() as change:
            change.study.plain_variant.baseline["eval_loss"] = study.best().eval_loss / 1.2
            change.save_study()
        assert "chosen answers became much less likely" in study.verdict()["warnings"][0]
        assert study.status()["baseline"]["preference_accuracy"] == 0.5 and study.best().packing
        assert [study.logs(number).count("computed the untuned") for number in (0, 1)] == [2, 0]


@SLOW
def test_a_parked_dpo_trial_goes_on_though_the_reference_is_lost_and_is_confirmed_tested_and_merged(
    models, monkeypatch
):
    sections = {"search": {"beta": [0.1, 0.5]}, "data": {"test": 0.2}, "sweep": {"evaluate_at": [0.5]}}
    spec = objectives.spec_for(models("gpt2"), "dpo", **sections)
    straight = sweeper.run(spec | {"study": "straight", "resources": {"devices": "cpu:2"}})
    assert sum(straight.logs(number).count("computed the untuned") for number in (0, 1)) == 2  # by either slot
    park_at_every_evaluation(monkeypatch)
    turn = policy.promoted

    def forgets(*arguments):
        for folder in Path("sweeps/tiny/tokens").glob("*/untuned-*") if (chosen := turn(*arguments)) else ():
            shutil.rmtree(folder)
        return chosen

    monkeypatch.setattr(policy, "promoted", forgets)
    study = sweeper.run(write_spec(spec), overrides={"sweep.pruner": "auto", "resources.reuse_workers": False})
    expected = {trial.params["beta"]: trial.history for trial in straight.trials()}
    for trial in study.trials():
        assert trial.attempts == 2 and trial.history == [
            approx(point, rel=1e-5) for point in expected[trial.params["beta"]]
        ]
    assert_has_its_scores(study, study.best())
    tested = cli_json("confirm", "tiny", "--top", 1, "--seeds", 2, "--set", "resources.reuse_workers=auto")
    on_test = objectives.scores(study, reference.reload(study, study.best()), split="test")
    assert tested["confirmation"]["test"] == approx(on_test, rel=1e-4)
    done = cli_json("export", "tiny", "merged", "--merge")
    assert done["merged_value"] == done["value"] and done["merged_into"] == "dequantised" and len(done["samples"]) == 3
    cli("check", "merged/sweep.yaml")


@pytest.mark.faults
def test_a_dpo_trial_that_runs_out_of_memory_keeps_its_pairs_whole_and_its_scores():
    base = tiny.build_model("mistral", Path("base").absolute(), intermediate_size=8192)
    rows = [row | {"chosen": row["chosen"] + " red fox" * 60} for row in tiny.preferences(24)]
    sections = {"train": {"batch_size": 8, "learning_rate": 1e-4}, "sweep": {"evaluate_at": [1]}}
    spec = objectives.spec_for(base, "dpo", rows, resources={"packing": False}, **sections)
    free = sweeper.run(spec, overrides=["study=free", "resources.max_memory=999GiB"]).best()
    capped = sweeper.run(spec, overrides=[f"resources.max_memory={free.peak_memory_bytes - 200 * 2**20}"]).best()
    assert capped.attempts > 1 and capped.micro_batch_size < free.micro_batch_size
    assert objectives.stored_scores(capped) == approx(objectives.stored_scores(free), rel=1e-4)


@SLOW
@pytest.mark.parametrize(
    ("strategy", "kind", "objective", "method"),
    [
        ("zero3", "distilbert", "regression", "lora"),
        ("fsdp", "mistral", "reward", "full"),
        ("fsdp", "bert", "multilabel", "lora"),
        ("zero3", "mistral", "dpo", "full"),
    ],
)
def test_a_sharded_trial_has_the_scores_of_a_single_process(models, monkeypatch, strategy, kind, objective, method):
    sections = {"model": {"quantization": "none"}, "train": {"method": method, "learning_rate": 3e-4}}
    spec = objectives.spec_for(models(kind), objective, **sections)
    alone = sweeper.run(spec | {"study": "alone"})
    if strategy == "fsdp":
        allow_cpu_fsdp(monkeypatch)
    study = sweeper.run(spec | {"resources": tiny.on_ranks(2, strategy=strategy, micro_batch_size=2)})
    assert study.status()["baseline"] == approx(alone.status()["baseline"], rel=1e-4, abs=1e-4)  # the head is seeded
    assert objectives.stored_scores(study.best()) == approx(objectives.stored_scores(alone.best()), rel=1e-4, abs=1e-4)
    assert_has_its_scores(study, study.best())
