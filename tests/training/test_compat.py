"""Each private name that the ranks use, tried on the real library. One of these fails when it moves."""

import ctypes
import inspect
import os
import sys
from pathlib import Path

import pytest

from tests.support import tiny


@pytest.fixture
def compat():
    from sweeper.training import compat

    return compat


def test_the_trainer_syncs_when_told_and_saves_a_checkpoint_through_our_own_save(compat, tmp_path, monkeypatch):
    import transformers
    from safetensors.torch import load_file

    model = tiny.in_memory("llama")
    trainer = compat.Trainer(model, transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none"))
    for now in (False, True):
        trainer.sync_gradients(now)
        assert trainer.accelerator.sync_gradients is now
    trainer.create_optimizer_and_scheduler(1)
    monkeypatch.setattr(model, "is_quantized", True, raising=False)
    model.register_buffer("packed", model.lm_head.weight.detach().byte())
    trainer.save_checkpoint()
    assert (tmp_path / "checkpoint-0/optimizer.pt").exists()
    assert set(load_file(tmp_path / "checkpoint-0/model.safetensors")) == set(dict(model.named_parameters()))


def test_a_models_attention_and_the_old_names_of_its_experts_are_known(compat):
    assert compat.attention_of(tiny.in_memory("llama")) == "sdpa"
    assert {"w1", "w2", "w3"} <= set(compat.expert_layer_names(tiny.in_memory("mixtral")))


def test_a_model_asks_our_function_for_its_mask_only_for_the_while(compat):
    import torch

    model, ids, asked = tiny.in_memory("llama"), torch.ones(1, 5, dtype=torch.long), []
    with compat.sdpa_masks_from(lambda **options: asked.append(options["q_length"])):
        model(ids)
    model(ids)
    assert asked == [5]


def test_views_are_told_from_tensors(compat):
    import torch

    assert compat.is_view(torch.ones(4).view(2, 2)) and not compat.is_view(torch.ones(4))


def test_the_switches_that_we_set_in_bitsandbytes_peft_and_deepspeed_are_still_read(compat):
    from importlib.resources import files

    from bitsandbytes.nn import Linear4bit
    from peft.tuners import trainable_tokens

    layer = Linear4bit(8, 8)
    compat.forbid_repacking(layer)
    assert layer.support_avx512bf16_for_cpu is False
    assert "self.support_avx512bf16_for_cpu" in inspect.getsource(Linear4bit.forward)
    assert "self._collect_token_weights(weight, " in inspect.getsource(trainable_tokens.layer)
    assert "self.gradient_accumulation_steps" in (files("deepspeed") / "runtime/zero/stage_1_and_2.py").read_text()


def test_a_base_model_gets_back_its_own_layers_and_hooks(compat):
    from peft import LoraConfig, get_peft_model

    model, called = tiny.in_memory("llama"), []
    before, saved = dict(model.named_modules()), compat.BaseLayers(model)
    get_peft_model(model, LoraConfig(target_modules="all-linear"))
    model.lm_head.register_forward_hook(lambda *_: called.append(True))
    saved.restore(checkpointing=False)
    model(**model.dummy_inputs)
    assert dict(model.named_modules()) == before and not called


@pytest.mark.integration
def test_an_extension_is_built_although_a_killed_build_left_its_lock(compat, tmp_path, monkeypatch):
    from torch.utils import cpp_extension

    monkeypatch.setattr(cpp_extension.FileBaton, "wait", lambda _: pytest.fail("it waits for a dead build"))
    monkeypatch.setattr(cpp_extension, "FileBaton", cpp_extension.FileBaton)  # to be put back
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")  # for ninja
    (tmp_path / "lock").touch()
    (tmp_path / "seven.cpp").write_text('extern "C" int seven() { return 7; }')
    compat.outlive_killed_builds()
    built = cpp_extension.load("seven", [str(tmp_path / "seven.cpp")], build_directory=tmp_path, is_python_module=False)
    assert ctypes.CDLL(built).seven() == 7
