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


def test_a_model_that_is_readied_for_training_has_the_tokenizers_special_tokens(compat):
    model = tiny.in_memory("llama", eos_token_id=7)
    compat.ready_for_training(model, tiny.build_tokenizer("mistral"))
    assert model.config.eos_token_id == 1 and model.generation_config.eos_token_id == [1, 7]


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


@pytest.mark.parametrize("width", [16, 32, 64, 96])
def test_a_4_bit_weight_of_any_width_gets_its_own_blocks_scales(compat, width):
    """On a CPU with AVX-512, bitsandbytes alone gets only the width of 64 right."""
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    # Each block of 64 holds only its own maximum and the negative of that, which nf4 stores exactly.
    weight = (torch.arange(1.0, 13.0)[:, None] * torch.tensor([1.0, -1.0]).repeat(32)).view(-1, width)
    compat.dequantise_any_width_on_cpu()
    assert torch.equal(dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")), weight)


def test_the_switches_that_we_set_in_bitsandbytes_peft_and_deepspeed_are_still_read(compat):
    from importlib.resources import files

    from bitsandbytes.nn import Linear4bit
    from peft.tuners import trainable_tokens

    layer = Linear4bit(8, 8)
    compat.forbid_repacking(layer)
    assert layer.support_avx512bf16_for_cpu is False
    assert "self.support_avx512bf16_for_cpu" in inspect.getsource(Linear4bit.forward)
    assert "self._collect_token_weights(weight, " in inspect.getsource(trainable_tokens.layer)
    gathering = "def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters"
    assert gathering in (files("deepspeed") / "runtime/engine.py").read_text()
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


def test_transformers_names_the_layers_to_shard(compat, models):
    import transformers

    assert compat.layer_classes(transformers.AutoModel.from_pretrained(models("bert"))) == ["BertLayer"]
