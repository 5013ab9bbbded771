"""The same promises on real GPUs. Needs no network."""

import pytest
from pytest import approx

import sweeper
from sweeper.launchers.devices import visible_gpus
from tests.support import reference, tiny

pytestmark = pytest.mark.gpu


def run_on(models, count, name="tiny", resources=(), **sections):
    if len(visible_gpus()) < count:
        pytest.skip(f"needs {count} GPUs")
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    devices = {"devices": list(range(count)), "devices_per_trial": "all", **dict(resources)}
    return sweeper.run(tiny.spec_for(models("mistral"), rows, study=name, resources=devices, **sections))


@pytest.mark.parametrize(
    ("quantization", "dtype"), [("nf4", "fp32"), ("nf4", "auto"), ("nf4", "fp16"), ("int8", "auto")]
)
def test_a_score_is_what_the_reloaded_adapter_gives(models, quantization, dtype):
    study = run_on(models, 1, model={"quantization": quantization, "dtype": dtype}, search={"lora_r": [4, 8]})
    for trial in study.trials():
        assert trial.eval_loss == approx(
            reference.reloaded_score(study, trial, "cuda"), abs=1e-4 if dtype == "fp32" else 0.03
        )
    assert study.verdict()["gain"] > 0.05


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
@pytest.mark.parametrize("count", [1, 2])
def test_every_strategy_gives_the_one_gpu_score(models, strategy, count):
    spread = run_on(models, count, resources={"strategy": strategy, "micro_batch_size": 2})
    assert spread.best().eval_loss == approx(run_on(models, 1, "alone").best().eval_loss, abs=1e-4)
