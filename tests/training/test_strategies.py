"""FSDP and DeepSpeed really shard here, on two CPU ranks, and must give what a plain loop gives."""

import json
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from sweeper.spec.strategies import Strategy
from tests.support import reference, tiny, warm
from tests.support.commands import ROOT, events

pytestmark = pytest.mark.recipes

METHODS = {
    "full": {"train": {"method": "full", "learning_rate": 1e-3}, "model": {"quantization": "none"}},
    "lora": {"train": {}, "model": {"quantization": "none"}},
    "qlora": {"train": {}, "model": {"quantization": "nf4"}},
}
CASES = [
    pytest.param("zero2", "optimizer", "full", "fp32", marks=pytest.mark.long),  # DeepSpeed compiles its Adam
    ("zero2", "none", "lora", "fp32"),
    ("zero2", "none", "qlora", "bf16"),
    ("zero3", "none", "full", "bf16"),
    ("zero3", "none", "qlora", "bf16"),
    ("zero3", "none", "qlora", "fp32"),
    ("fsdp", "none", "qlora", "fp32"),
    ("fsdp", "none", "qlora", "bf16"),
    ("zero3", "all", "lora", "fp32"),
]


def allow_cpu_fsdp(monkeypatch):
    monkeypatch.setattr(Strategy, "needs_gpus", False)
    warm.add_to_python_path(monkeypatch, ROOT / "tests/support/cpu_fsdp")


def spec_for(models, strategy, offload="none", method="qlora", dtype="fp32", **sections):
    return tiny.spec_for(
        models("mistral"),
        tiny.write_jsonl("rows.jsonl", tiny.pairs(42)),
        model=METHODS[method]["model"] | {"dtype": dtype} | sections.pop("model", {}),
        train=METHODS[method]["train"] | {"weight_decay": 0.1},
        resources=tiny.on_ranks(
            2, strategy=strategy, offload=offload, **sections.pop("resources", {"micro_batch_size": 2})
        ),
        **sections,
    )


@pytest.mark.parametrize(("strategy", "offload", "method", "dtype"), CASES)
def test_every_strategy_gives_the_single_process_score_and_whole_weights(
    models, monkeypatch, strategy, offload, method, dtype
):
    if strategy == "fsdp":
        allow_cpu_fsdp(monkeypatch)
    study = sweeper.run(spec_for(models, strategy, offload, method, dtype))
    trial, tolerance = study.best(), 1e-4 if dtype == "fp32" else 0.03
    assert study.verdict()["gain"] > 0.2
    assert trial.eval_loss == approx(reference.trained_score(study, {}), abs=tolerance)
    assert trial.eval_loss == approx(reference.reloaded_score(study, trial), abs=tolerance)
    wrapper = {"ddp": "DistributedDataParallel", "fsdp": "FSDP"}.get(strategy, "DeepSpeedEngine")
    if (strategy, method) == ("ddp", "lora"):  # adapters are all-reduced in one buffer
        wrapper = "PeftModel"
    assert events("sweeps/tiny/trials/0")[0]["wrapper"].startswith(wrapper)


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_a_sharded_adapter_with_added_tokens_generates_and_reloads(models, monkeypatch, strategy):
    if strategy == "fsdp":
        allow_cpu_fsdp(monkeypatch)
    sweep = {"metric": "rouge1", "evaluate_at": [0.5], "generation": {"max_new_tokens": 5, "max_examples": 5}}
    model = {"added_tokens": ["Say ", " fox"]}
    study = sweeper.run(spec_for(models, strategy, method="lora", sweep=sweep, model=model, resources={}))
    trial = study.best()
    assert trial.eval_loss == approx(reference.reloaded_score(study, trial), abs=1e-4)
    assert json.loads(Path(trial.weights, "adapter_config.json").read_text())["trainable_token_indices"]


def test_under_zero_dropout_and_activation_checkpointing_stay_on_between_evaluations(models):
    """Both work only in training mode. Ranks with the same micro-batches draw the same masks under any strategy."""

    def losses(strategy):
        resources = {"micro_batch_size": 2, "packing": False, "activation_checkpointing": True}
        spec = spec_for(models, strategy, method="lora", study=strategy, resources=resources)
        spec["train"]["lora_dropout"] = 0.5
        return [point["eval_loss"] for point in sweeper.run(spec).best().history]

    expected = losses("ddp")
    assert len(expected) > 1
    assert losses("zero3") == approx(expected, abs=1e-5)


def test_fsdp_that_falls_back_to_ddp_fails_the_trial(models, monkeypatch):
    monkeypatch.setattr(Strategy, "needs_gpus", False)  # past the driver's refusal, but with accelerate as it is
    with pytest.raises(sweeper.RunError):
        sweeper.run(spec_for(models, "fsdp"))
    assert "should run fsdp on 2 ranks" in sweeper.open_study("tiny").trials()[0].error


@pytest.mark.parametrize(
    ("strategy", "method"), [("ddp", "full"), ("fsdp", "full"), ("zero3", "full"), ("layers", "lora")]
)
def test_a_loss_in_chunks_gives_the_same_score_under_each_strategy(monkeypatch, strategy, method):
    if strategy == "fsdp":
        allow_cpu_fsdp(monkeypatch)
    # 128 targets make a chunk, and each step gives one rank more than that, and mostly the other fewer.
    folder = tiny.build_model("mistral", Path("model").absolute(), vocab_size=262_144, hidden_size=16)
    rows = [{"text": f"{index} " + " ".join(tiny.WORDS * (7 if index % 2 else 1))} for index in range(7)]
    spec = spec_for(lambda kind: folder, strategy, method=method, resources={}, sweep={"evaluate_at": [1]})
    spec["data"]["train"], spec["train"]["batch_size"] = tiny.write_jsonl("texts.jsonl", rows), 2
    study = sweeper.run(spec)
    assert study.best().world_size == (1 if strategy == "layers" else 2) and study.verdict()["gain"] > 0.003
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)
    assert study.best().eval_loss == approx(reference.reloaded_score(study, study.best()), abs=1e-4)
