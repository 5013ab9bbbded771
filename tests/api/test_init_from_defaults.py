"""What `init --from` takes a missing key to mean.

The values are those of Axolotl 0.19.0's and LLaMA-Factory 0.9.5's source, and of the installed TRL.
"""

import pytest

from tests.support import tiny
from tests.support.importing import (
    AXOLOTL,
    AXOLOTL_LORA,
    FACTORY,
    TRL,
    Converted,
    describe,
    start_offline,
)


@pytest.fixture(autouse=True)
def offline(in_scratch_folder, monkeypatch):
    start_offline(monkeypatch)


TRL_LORA = TRL | {"use_peft": True}
AXOLOTL_PAIRS = AXOLOTL_LORA | {"lora_dropout": 0.1, "datasets": [{"path": "acme/rows", "type": "chatml.intel"}]}


@pytest.mark.parametrize("config", [AXOLOTL, FACTORY, TRL])
def test_the_optimiser_is_that_of_transformers(config):
    first = Converted(config).first
    assert (first.optimizer, first.weight_decay, first.max_grad_norm) == ("adamw_torch_fused", 0, 1)


@pytest.mark.parametrize(
    ("config", "is_double"),
    [
        (AXOLOTL_LORA | {"adapter": "qlora", "load_in_4bit": True}, True),
        (FACTORY | {"quantization_bit": 4}, True),
        (TRL_LORA | {"load_in_4bit": True}, False),
    ],
)
def test_four_bits_are_nf4(config, is_double):
    model = Converted(config).model
    assert (model.quantization, model.double_quant) == ("nf4", is_double)


@pytest.mark.integration
def test_trls_defaults_are_those_of_its_own_classes():
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as usual_targets
    from trl import DPOConfig, ModelConfig, RewardConfig, SFTConfig
    from trl.experimental.orpo import ORPOConfig

    adapters = ModelConfig()
    for objective, kind in {"sft": SFTConfig, "dpo": DPOConfig, "orpo": ORPOConfig, "reward": RewardConfig}.items():
        theirs = kind(use_cpu=True, bf16=False)
        made = Converted(TRL_LORA, "--objective", objective, folder=objective)
        expected = {
            "learning_rate": theirs.learning_rate,
            "batch_size": theirs.per_device_train_batch_size * theirs.gradient_accumulation_steps,
            "epochs": theirs.num_train_epochs,
            "lr_scheduler": theirs.lr_scheduler_type,
            "warmup_ratio": theirs.warmup_steps,
            "optimizer": theirs.optim,
            "weight_decay": theirs.weight_decay,
            "max_grad_norm": theirs.max_grad_norm,
            "lora_r": adapters.lora_r,
            "alpha": adapters.lora_alpha,
            "lora_dropout": 0 if getattr(theirs, "disable_dropout", False) else adapters.lora_dropout,
            "target_modules": usual_targets["llama"],
        }
        if hasattr(theirs, "beta"):
            expected["beta"] = theirs.beta
        assert {name: getattr(made.first, name) for name in expected} == expected
        assert (made.data.max_length, made.spec.seed) == (theirs.max_length, theirs.seed)


@pytest.mark.parametrize(
    ("config", "dropout"),
    [
        (TRL_LORA | {"beta": 0.1}, 0),
        (TRL_LORA | {"beta": 0.1, "disable_dropout": False}, 0.05),
        (TRL_LORA | {"lora_task_type": "SEQ_CLS", "lora_dropout": 0.1}, 0),
        (AXOLOTL_PAIRS | {"rl": "dpo"}, 0),
        (AXOLOTL_PAIRS | {"rl": "orpo"}, 0),
        (AXOLOTL_PAIRS | {"reward_model": True}, 0),
        (FACTORY | {"stage": "dpo", "lora_dropout": 0.1}, 0),
        (FACTORY | {"stage": "rm", "lora_dropout": 0.1}, 0.1),
    ],
)
def test_adapters_have_no_dropout_where_the_tools_trainer_turns_it_off(config, dropout):
    columns = {"prompt": "question", "chosen": "chosen", "rejected": "rejected"}
    describe(mine={"hf_hub_url": "acme/rows", "ranking": True, "columns": columns})
    made = Converted(config)
    assert made.first.lora_dropout == dropout
    assert ("turns all dropout off" in made.said) == (dropout == 0)


@pytest.mark.parametrize(
    ("more", "dtype"),
    [
        ({}, "auto"),
        ({"bf16": "auto", "fp16": True}, "fp16"),
        ({"bf16": None}, "fp32"),
        ({"bf16": False}, "fp32"),
        ({"bf16": False, "load_in_8bit": True}, "fp16"),
    ],
)
def test_axolotls_precision(more, dtype):
    assert Converted(AXOLOTL_LORA | more).model.dtype == dtype


def test_axolotls_tokenizer_default_is_the_template_that_the_config_names():
    chats = [{"path": "acme/rows", "type": "chat_template", "chat_template": "tokenizer_default"}]
    assert Converted(AXOLOTL | {"datasets": chats, "chat_template": "chatml"}).model.chat_template == "chatml"


@pytest.mark.parametrize("kind", ["chatml", "llama3.default"])
@pytest.mark.parametrize("is_local", [True, False])
def test_axolotls_default_pairs_find_their_prompt(kind, is_local):
    row = {"question": "Which?", "chosen": "this one", "rejected": "that one"}
    path = "acme/rows"
    if is_local:
        row["instruction"] = "Not this."
        path = tiny.write_jsonl("rows.jsonl", [row])
    pair = Converted(AXOLOTL | {"rl": "dpo", "datasets": [{"path": path, "type": kind}]}).example(**row)
    assert [turn["content"] for turn in pair.chosen.messages] == ["Which?", "this one"]


@pytest.mark.parametrize(
    ("more", "key"),
    [
        ({"micro_batch_size": 2, "batch_size": 8}, "batch_size"),
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"float32": True}, "float32"),
        (
            {"datasets": [{"path": "acme/rows", "type": "chat_template"}], "default_system_message": "Be brief."},
            "default_system_message",
        ),
        (
            {"datasets": [{"path": "acme/rows", "type": "chat_template", "chat_template_jinja": "{{ messages }}"}]},
            "datasets[0].chat_template_jinja",
        ),
    ],
)
def test_a_key_that_axolotl_ignores_is_named(more, key):
    assert f" {key} is taken at its word, although Axolotl" in Converted(AXOLOTL_LORA | more).said
    assert "at its word" not in Converted(AXOLOTL_LORA, folder="plain").said


def test_llama_factory_reads_no_column_that_its_columns_leave_out():
    describe(mine={"hf_hub_url": "acme/rows", "columns": {"query": "input", "response": "output"}})
    example = Converted(FACTORY).example(instruction="Not this.", input="3 4", output="7")
    assert [turn["content"] for turn in example.messages] == ["3 4", "7"]


def test_llama_factorys_plain_text_is_the_instruction_and_its_input():
    assert Converted(FACTORY | {"stage": "pt"}).example(instruction="One", input="two").text == "One\ntwo"


@pytest.mark.parametrize(
    ("more", "length", "too_long"),
    [({}, 2048, "split"), ({"packing": False}, 2048, "truncate"), ({"packing": True}, 2047, "split")],
)
def test_llama_factory_splits_a_long_text_only_where_it_packs(more, length, too_long):
    data = Converted(FACTORY | {"stage": "pt"} | more).data
    assert (data.max_length, data.too_long) == (length, too_long)
