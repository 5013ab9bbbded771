"""What cannot work is refused before any download or trial."""

import json
from pathlib import Path

import pytest

import sweeper
from sweeper.session.preflight import set_up
from sweeper.spec.loading import load_spec
from tests.support import tiny
from tests.support.commands import cli, pretend_gpus, script_spec, write_spec


def spec_with(config, **sections):
    """The model has no weights and no tokenizer, so a refusal that came later would be about those."""
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return write_spec({"data": {"train": __file__}, **sections, "model": {"name": "model"} | sections.get("model", {})})


@pytest.mark.parametrize(
    ("stored", "sections", "words"),
    [
        ({"quant_method": "awq"}, {}, "already quantised with awq"),
        ({"quant_method": "gptq"}, {"model": {"quantization": "none"}}, "already quantised with gptq"),
        ({"load_in_4bit": True}, {"train": {"method": "full"}}, "cannot be tuned in full"),
        ({"load_in_4bit": True}, {"resources": {"strategy": "zero3"}}, "zero3 cannot shard"),
    ],
)
@pytest.mark.parametrize("command", ["check", "plan", "run"])
def test_a_quantised_checkpoint_that_cannot_train_is_refused_with_the_reason(command, stored, sections, words):
    assert words in cli(command, spec_with({"quantization_config": stored}, **sections), code=2).output


def test_gemma_3_is_refused_in_fp16(monkeypatch):
    pretend_gpus(monkeypatch, 1)
    spec = spec_with({"model_type": "gemma3"}, model={"dtype": "fp16"})
    assert "overflows in fp16" in cli("run", spec, code=2).output


def test_a_failing_nvidia_smi_is_an_error_and_not_a_night_on_the_cpu(monkeypatch):
    pretend_gpus(monkeypatch, 1)
    Path("bin/nvidia-smi").write_text("#!/bin/sh\necho 'Failed to initialize NVML: version mismatch'\nexit 18\n")
    spec = script_spec(resources={}, sweep={"trials": 1})
    with pytest.raises(sweeper.InputError, match=r"(?s)version mismatch.*resources.devices: cpu"):
        sweeper.run(spec)
    assert sweeper.run(spec, overrides=["resources.devices=cpu"]).best().state == "complete"


@pytest.mark.integration
def test_under_layers_a_trial_is_one_process_with_all_its_gpus_and_starts_from_the_estimate(models, monkeypatch):
    pretend_gpus(monkeypatch, 4)
    resources = {"devices": "gpu", "devices_per_trial": 2, "strategy": "layers"}
    spec = load_spec(
        tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", tiny.pairs(42)), resources=resources)
    )
    setup = set_up(spec, Path(), None, print, trust_data=False)
    assert [(slot.size, [gpu.id for gpu in slot.gpus]) for slot in setup.slots] == [(1, ["0", "1"]), (1, ["2", "3"])]
    (variant,) = setup.variants.values()
    assert variant.shape.trainable == 2 * 16 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))
