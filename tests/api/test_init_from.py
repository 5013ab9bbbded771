"""`init --from`. The expected defaults are those in each tool's own source."""

import json
import math
from pathlib import Path

import pytest

import sweeper
from tests.support import reference, tiny
from tests.support.commands import cli, pretend_gpus
from tests.support.importing import (
    AXOLOTL,
    AXOLOTL_LORA,
    CHAT,
    FACTORY,
    SECRET,
    TRL,
    Converted,
    describe,
    refusal,
    start_offline,
    written,
)

GRPO = TRL | {"reward_funcs": ["think_format_reward"]}


@pytest.fixture(autouse=True)
def offline(in_scratch_folder, monkeypatch):
    start_offline(monkeypatch)


@pytest.mark.parametrize(
    ("config", "train", "length"),
    [
        (
            AXOLOTL,
            {"method": "full", "batch_size": 1, "epochs": 1, "lr_scheduler": "cosine", "warmup_ratio": 0.03},
            512,
        ),
        (
            FACTORY,
            {"method": "lora", "batch_size": 8, "epochs": 3, "lr_scheduler": "linear", "warmup_ratio": 0}
            | {"learning_rate": 5e-5, "lora_r": 8, "alpha": 16, "lora_dropout": 0, "target_modules": "all-linear"},
            2048,
        ),
        (TRL, {"method": "full", "batch_size": 8, "epochs": 3, "learning_rate": 2e-5, "warmup_ratio": 0}, 1024),
        (
            TRL | {"use_peft": True},
            {"lora_r": 16, "alpha": 32, "lora_dropout": 0.05, "target_modules": ["q_proj", "v_proj"]},
            1024,
        ),
    ],
)
def test_a_key_that_is_left_out_has_its_own_tools_default(config, train, length):
    made = Converted(config)
    assert {name: getattr(made.first, name) for name in train} == train
    assert (made.data.max_length, made.model.quantization, made.spec.seed) == (length, "none", 42)
    assert made.data.too_long == ("drop" if config is AXOLOTL else "truncate")
    cli("check", made.path)


def test_a_config_as_people_keep_it_is_the_first_trial_and_the_middle_of_the_search():
    made = Converted(
        f"""
        base_model: acme/base
        base_model_config: acme/base
        revision_of_model: 0012e45
        model_type: LlamaForCausalLM
        load_in_8bit: no
        load_in_4bit: yes
        adapter: qlora
        lora_model_dir:
        lora_r: 32
        lora_alpha: 16
        lora_dropout: 0.05
        lora_target_modules:
        lora_target_linear: true
        datasets:
          - path: acme/rows
            name: 1.50
            split: train[:10%]
            type: chat_template
            shards: 4
        chat_template: chatml
        val_set_size: 0.05
        sequence_len: 4096
        sample_packing: true
        micro_batch_size: 2
        gradient_accumulation_steps: 4
        num_epochs: 4
        optimizer: adamw_bnb_8bit
        lr_scheduler: one_cycle
        learning_rate: 2e-4
        warmup_steps: 10
        adam_beta1: 0.9
        adam_beta2: 0.95
        group_by_length: off
        bf16: auto
        fp16:
        flash_attention: true
        gradient_checkpointing: true
        wandb_project: mine
        hub_token: {SECRET}
        my_own_key: {SECRET}
        output_dir: ./out
        saves_per_epoch: 1
        deepspeed:
        special_tokens:
          pad_token: <pad>
          eos_token: <|im_end|>
        """,
        "--gpus",
        2,
    )
    assert made.spec.sweep.start_from == [{"learning_rate": 2e-4, "weight_decay": 0, "lora_r": 32, "batch_size": 16}]
    assert made.spec.sweep.first_is_reference
    search = made.spec.search
    rates = search["learning_rate"]
    assert math.sqrt(rates.low * rates.high) == pytest.approx(2e-4) and rates.log
    assert (search["lora_r"], search["batch_size"]) == ([16, 32, 64], [8, 16, 32])
    assert (made.first.alpha, made.first.optimizer, made.first.epochs) == (16, "adamw_8bit", 4)
    assert (made.model.revision, made.model.quantization, made.model.chat_template) == ("0012e45", "nf4", "chatml")
    assert (made.data.train.config, made.data.train.split, made.data.eval) == ("1.50", "train[:10%]", 0.05)
    assert made.lost == {
        *("datasets[0].shards", "sample_packing", "lr_scheduler", "warmup_steps", "adam_beta2", "my_own_key"),
        "special_tokens.eos_token",
    }
    assert "theirs.yaml:32: adam_beta2" in made.said and "more examples than the 16" in made.said
    for text in (made.said, made.path.read_text()):
        assert "2 per device x 4 accumulated x 2 GPUs" in text and SECRET not in text


def test_the_visible_gpus_count_unless_they_share_their_examples(monkeypatch):
    pretend_gpus(monkeypatch, 4)
    made = Converted(TRL | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 5})
    assert made.first.batch_size == 60 and "--gpus N" in made.said
    shared = Converted(AXOLOTL | {"micro_batch_size": 3, "batch_size": 6, "context_parallel_size": 2}, folder="other")
    assert shared.first.batch_size == 12


@pytest.mark.parametrize(
    ("more", "steps", "warm"),
    [
        ({"warmup_steps": 7, "val_set_size": 0.25}, 3 * 38, 7),
        ({"warmup_steps": 7, "val_set_size": 40}, 3 * 40, 7),
        ({"warmup_steps": 7, "max_steps": 30}, 30, 7),
        ({"max_steps": 10_000, "num_epochs": 300}, 10_000, 100),
        ({"max_steps": 10_000, "val_set_size": 40}, 10_000, 3),
        ({"warmup_ratio": 0.1, "val_set_size": 0.25}, 3 * 38, 11),
        ({"warmup_ratio": 0.01, "val_set_size": 0.25}, 3 * 38, 2),
        ({"warmup_steps": 1, "val_set_size": 0.25}, 3 * 38, 2),
        ({"warmup_steps": 0, "warmup_ratio": 0.1, "val_set_size": 0.25}, 3 * 38, 0),
    ],
)
def test_warm_up_takes_as_many_steps_as_it_did(more, steps, warm):
    rows = [{"path": tiny.write_jsonl("rows.jsonl", [CHAT] * 200), "type": "chat_template"}]
    made = Converted(AXOLOTL | {"datasets": rows, "micro_batch_size": 4, "num_epochs": 3} | more)
    assert math.ceil(round(made.first.warmup_ratio * steps, 9)) == warm and not made.lost
    assert ("batch_size" in made.spec.search) == ("max_steps" not in more)


def test_paths_start_from_the_working_directory_and_then_from_the_config():
    Path("configs").mkdir()
    files = [tiny.write_jsonl(name, [CHAT]) for name in ("a.jsonl", "configs/b.jsonl", "configs/a.jsonl")]
    entries = [
        {"path": "a.jsonl", "type": "chat_template"},
        {"path": "json", "data_files": ["b.jsonl"], "type": "chat_template"},
    ]
    made = Converted(AXOLOTL | {"datasets": entries}, name="configs/mine")
    assert made.data.train == files[:2] and str(Path.cwd()) not in made.path.read_text()


def test_files_that_are_not_here_are_named_and_still_converted():
    config = AXOLOTL | {"base_model": "./base", "datasets": [{"path": "my/rows.jsonl", "type": "alpaca"}]}
    said = cli("init", "--from", written(config)).output
    assert f"{Path('base').absolute()} is not here" in said and f"{Path('my/rows.jsonl').absolute()} is not" in said
    assert "train: my/rows.jsonl" in Path("sweep.yaml").read_text()


@pytest.mark.parametrize(
    ("kind", "row", "prompt"),
    [
        (
            "alpaca",
            {"instruction": "Add.", "input": "", "output": "007"},
            "Below is an instruction that describes a task. Write a response that appropriately completes the "
            "request.\n\n### Instruction:\nAdd.\n\n### Response:\n",
        ),
        (
            {"field_instruction": "the task", "field_output": "a", "system_prompt": "{Be} brief. "}
            | {"format": "{{#{instruction}}} {input}\n", "no_input_format": "{instruction}?"},
            {"the task": "Add", "input": "3 4", "a": "007"},
            "{Be} brief. {#Add} 3 4\n",
        ),
        ({"format": "{input}", "no_input_format": "{instruction}?"}, {"instruction": "Add", "output": "007"}, "Add?"),
        ({"format": "Q: {instruction} {input}"}, {"instruction": "Add", "output": "007"}, "Add "),
        ({"system_prompt": "Be brief. "}, {"instruction": "Add", "system": "", "output": "007"}, "Add "),
        ({"system_prompt": "Be brief. "}, {"instruction": "Add", "system": "Sum: ", "output": "007"}, "Sum: Add "),
    ],
)
def test_axolotls_prompts_are_built_as_it_builds_them(kind, row, prompt):
    example = Converted(AXOLOTL | {"datasets": [{"path": "acme/rows", "type": kind}]}).example(**row)
    assert (example.prompt, example.completion) == (prompt, "007")


def test_llama_factorys_columns_come_from_its_dataset_info():
    columns = {"prompt": "Task 📝", "query": "text", "response": "answer", "system": "role"}
    describe("sets", mine={"file_name": "rows.jsonl", "columns": columns}, other={"script_url": "unused"})
    row = {"Task 📝": "Add", "text": "3 4", "answer": "7", "role": "Be brief"}
    file = tiny.write_jsonl("sets/rows.jsonl", [row])
    made = Converted(FACTORY | {"dataset_dir": "sets", "template": "vicuna", "lora_target": "q_proj, v_proj"})
    assert [turn["content"] for turn in made.example(**row).messages] == ["Be brief", "Add\n3 4", "7"]
    assert (made.data.train, made.first.target_modules, made.lost) == (file, ["q_proj", "v_proj"], {"template"})


def test_datasets_of_two_kinds_are_joined_if_their_columns_are_the_usual_ones():
    chats = {"hf_hub_url": "acme/chats", "formatting": "sharegpt"}
    describe(a={"hf_hub_url": "acme/rows"}, b=chats, c=chats | {"columns": {"messages": "talk"}})
    assert "data/dataset_info.json:9: c is read in another way than" in refusal(FACTORY | {"dataset": "a,c"})
    made = Converted(FACTORY | {"dataset": "a, b", "max_samples": 100})
    assert [source.hub for source in made.data.train] == ["acme/rows", "acme/chats"]
    assert made.example(instruction="Hi", output="Yes?") == made.example(conversations=CHAT["messages"])
    assert ([source.split for source in made.data.train], made.lost) == (["train[:100]"] * 2, {"a"})


@pytest.mark.parametrize(
    ("row", "more", "loss_on", "columns"),
    [
        (CHAT, {}, "all", {}),
        (CHAT, {"assistant_only_loss": True}, "auto", {}),
        (CHAT | {"prompt": "a", "completion": "b"}, {}, "auto", {"prompt": "prompt", "completion": "completion"}),
        ({"instruction": "a", "output": "b", "body": "ab"}, {"dataset_text_field": "body"}, "auto", {"text": "body"}),
    ],
)
def test_trls_loss_falls_where_its_rows_put_it(row, more, loss_on, columns):
    rows = [{"path": "json", "data_files": tiny.write_jsonl("rows.jsonl", [row])}]
    made = Converted({"model_name_or_path": "acme/base", "datasets": rows} | more)
    assert (made.data.loss_on, made.data.columns, made.lost) == (loss_on, columns, set())


def test_trls_test_split_is_the_eval_set_and_unseen_rows_are_owned_up_to():
    made = Converted(
        TRL | {"eval_strategy": "steps", "dataset_config": "en", "warmup_steps": 0.1, "env": {"A": SECRET}}
    )
    assert (made.data.eval.split, made.data.eval.config, made.first.warmup_ratio) == ("test", "en", 0.1)
    assert made.lost == {"assistant_only_loss"} and SECRET not in made.said + made.path.read_text()


@pytest.mark.parametrize(
    ("config", "options", "train"),
    [
        (TRL | {"beta": 0.3}, [], {"objective": "dpo", "beta": 0.3, "learning_rate": 1e-6}),
        (TRL | {"beta": 0.3}, ["--objective", "orpo"], {"objective": "orpo", "beta": 0.3}),
        (TRL | {"loss_type": ["ipo"]}, [], {"objective": "dpo", "beta": 0.1, "dpo_loss": "ipo"}),
        (TRL | {"use_peft": True, "lora_task_type": "SEQ_CLS"}, [], {"objective": "reward", "learning_rate": 1e-4}),
        (FACTORY | {"stage": "dpo", "pref_beta": 0.3}, [], {"objective": "dpo", "beta": 0.3, "learning_rate": 5e-5}),
        (FACTORY | {"stage": "dpo", "pref_loss": "orpo"}, [], {"objective": "orpo", "beta": 0.1}),
        (FACTORY | {"stage": "rm"}, [], {"objective": "reward"}),
        (AXOLOTL | {"rl": "ipo", "rl_beta": 0.3}, [], {"objective": "dpo", "dpo_loss": "ipo", "beta": 0.3}),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.3}, [], {"objective": "orpo", "beta": 0.3}),
    ],
)
def test_preferences_keep_their_objective_and_their_rows(config, options, train):
    columns = {"chosen": "chosen", "rejected": "rejected", "prompt": "question"}
    describe(mine={"hf_hub_url": "acme/rows", "ranking": True, "columns": columns})
    rows = {"datasets": [{"path": "acme/rows", "type": "chatml.intel"}]} if "base_model" in config else {}
    made = Converted(config | rows, *options)
    assert {name: getattr(made.first, name) for name in train} == train
    pair = made.example(question="Which?", chosen="this one", rejected="that one")
    assert "Which?" in str(pair.chosen) and "this one" in str(pair.chosen) and "that one" in str(pair.rejected)


@pytest.mark.parametrize(
    ("more", "layout", "lost"),
    [
        ({"deepspeed": "zero.json"}, ("zero3", "all"), {"scheduler"}),
        (
            {"deepspeed": {"zero_optimization": {"stage": 2}}, "optimizer": "adamw_8bit"},
            ("zero2", "none"),
            {"optimizer"},
        ),
        ({"deepspeed": "gone.json"}, ("ddp", "none"), {"deepspeed"}),
        ({"fsdp_version": 2, "fsdp_config": {"offload_params": True}}, ("fsdp", "all"), set()),
        ({"fsdp": ["full_shard", "auto_wrap"], "peft_use_dora": True}, ("ddp", "none"), {"fsdp"}),
    ],
)
def test_sharding_becomes_a_strategy(more, layout, lost):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    settings = {"zero_optimization": zero, "gradient_clipping": "auto", "scheduler": {"type": "WarmupLR"}}
    Path("zero.json").write_text(json.dumps(settings))
    made = Converted(AXOLOTL_LORA | more)
    assert ((made.spec.resources.strategy, made.spec.resources.offload), made.lost) == (layout, lost)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (AXOLOTL | {"rl": "grpo"}, "theirs.yaml:10: rl is grpo, which is converted only from TRL"),
        (AXOLOTL | {"unfrozen_parameters": ["lm_head"]}, "unfrozen_parameters asks for a partly frozen model"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "type": "gpteacher"}]}, "datasets[0].type asks for rows of type gpt"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "data_files": "c.json"}]}, "data_files picks files of a Hub dataset"),
        (AXOLOTL | {"datasets": [{"path": f"https://me:{SECRET}@example.org/a"}]}, "path is a URL. Download it"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "type": {"format": "{q}"}}]}, "format may name only {instruction}"),
        (AXOLOTL | {"datasets": "a/b"}, "theirs.yaml:4: datasets must be a list of mappings"),
        (AXOLOTL | {"learning_rate": None}, "theirs.yaml:3: learning_rate is missing"),
        (AXOLOTL | {"learning_rate": "2,5e-4"}, 'theirs.yaml:3: learning_rate must be a number, not "2,5e-4"'),
        (AXOLOTL | {"micro_batch_size": 0}, "micro_batch_size must be greater than or equal to 1, not 0"),
        (FACTORY | {"stage": "kto"}, "theirs.yaml:4: stage asks for kto"),
        (FACTORY | {"finetuning_type": "freeze"}, "finetuning_type asks for freeze"),
        (FACTORY | {"use_galore": "yes"}, "use_galore asks for GaLore"),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, "pref_loss asks for simpo"),
        (FACTORY | {"stage": "dpo"}, "data/dataset_info.json:2: mine.ranking must be true"),
        (FACTORY | {"quantization_bit": 4, "quantization_method": "hqq"}, "asks for quantisation by hqq"),
        (FACTORY | {"dataset": "mien"}, "names mien, which data/dataset_info.json does not have. Did you mean mine?"),
        (FACTORY | {"dataset_dir": "gone"}, "gone/dataset_info.json, which is not here"),
        (TRL | {"reward_funcs": ["accuracy"]}, "reward_funcs has accuracy, which is none of accuracy_reward"),
        (TRL | {"num_generations": 4}, "reward_funcs is missing"),
        (TRL | {"reward_model_name_or_path": "acme/judge"}, "asks for a reward model"),
        (GRPO | {"num_generations": 3}, "does not divide a step's 8 answers"),
        (GRPO | {"loss_type": "bnpo"}, "For grpo it has dapo and dr_grpo"),
        (GRPO | {"beta": 0.04}, "Set use_peft: true, or beta: 0"),
        (TRL | {"loss_type": "hinge"}, "loss_type asks for the loss hinge"),
        (TRL | {"load_in_4bit": True}, "load_in_4bit asks for full tuning of quantised weights"),
        ({"model": {"name": "acme/base"}}, "theirs.yaml is not a config for Axolotl"),
        ("- a list", "theirs.yaml:1: expected a mapping"),
    ],
)
def test_what_cannot_be_trained_or_read_is_refused_by_name(config, said):
    message = refusal(config)
    assert said in message and SECRET not in message


def test_options_that_would_be_ignored_are_refused_and_no_spec_is_overwritten():
    assert "--from FILE" in cli("init", "--gpus", 2, code=2).stderr
    assert "Leave --model out" in refusal(TRL, "--model", "acme/other")
    assert "--objective is for TRL" in refusal(AXOLOTL, "--objective", "dpo")
    Converted(TRL)
    assert "already exists" in cli("init", "new", "--from", "theirs.yaml", code=2).stderr


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(("config", "tool"), [(AXOLOTL, "Axolotl"), (FACTORY, "LLaMA-Factory"), (TRL, "TRL")])
def test_such_a_file_given_as_a_spec_is_named_in_one_line(command, config, tool):
    (line,) = cli(command, written(config, "my run"), code=2).stderr.splitlines()
    assert f"a config for {tool}," in line and line.endswith("sweeper init --from 'my run.yaml'")


@pytest.mark.parametrize(
    "spec",
    [
        {"base_model": "acme/base", "data": {"train": "a.jsonl"}, "num_epochs": 2},
        {"model": {"name": "acme/base"}, "dataset": "a.jsonl", "num_train_epochs": 2},
        {"modle": {"name": "acme/base"}, "datasets": {"train": "a.jsonl"}, "serach": {}},
        TRL | {"search": {"learning_rate": [1e-4]}},
    ],
)
def test_a_spec_with_typos_is_still_told_its_typos(spec):
    said = cli("check", written(spec), code=2).stderr
    assert "unknown setting" in said and "--from" not in said


@pytest.mark.integration
def test_one_recipe_in_three_dialects_trains_the_same_first_trial(models):
    rows = []
    for pair in tiny.pairs(40):
        turns = zip(("user", "assistant"), pair.values(), strict=True)
        rows.append({"messages": [{"role": role, "content": text.strip()} for role, text in turns]})
    tiny.write_jsonl("data/rows.jsonl", rows)
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    chats = {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    describe(mine={"file_name": "rows.jsonl"} | chats)
    common = {"learning_rate": 5e-3, "weight_decay": 0.01, "warmup_steps": 3, "seed": 7}
    trainer = common | {"model_name_or_path": models("mistral"), "num_train_epochs": 2, "lr_scheduler_type": "cosine"}
    configs = {
        "axolotl": common
        | {"base_model": models("mistral"), "datasets": [{"path": "data/rows.jsonl", "type": "chat_template"}]}
        | {"val_set_size": 0.25, "num_epochs": 2, "micro_batch_size": 1, "gradient_accumulation_steps": 3}
        | {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True},
        "factory": trainer | {"dataset": "mine", "val_size": 10, "per_device_train_batch_size": 3},
        "trl": trainer
        | {"datasets": [{"path": "json", "data_files": "data/rows.jsonl"}], "test_split_size": 0.25}
        | {"per_device_train_batch_size": 3, "assistant_only_loss": True}
        | {"use_peft": True, "lora_r": 8, "lora_alpha": 16, "lora_dropout": 0, "lora_target_modules": "all-linear"},
    }
    here = ["model.dtype=fp32", "resources.devices=cpu", "wandb.mode=disabled", "sweep.select=last"]
    scores = []
    for name, config in configs.items():
        made = Converted(config, "--gpus", 2, name=name, folder=name)
        assert (made.first.batch_size, made.first.warmup_ratio, made.lost) == (6, 0.3, set())
        cli("check", made.path)
        study = sweeper.run(made.path, trials=1, overrides=[*here, "sweep.generation.samples=0"], quiet=True)
        (trial,) = study.trials()
        assert trial.params == {"learning_rate": 5e-3, "weight_decay": 0.01, "lora_r": 8, "batch_size": 6}
        scores.append(trial.value)
    assert scores == pytest.approx([reference.trained_score(study, trial.params)] * 3, abs=1e-4)


def test_a_grpo_config_keeps_its_rewards_and_counts_its_batch_in_prompts():
    import trl

    made = Converted(GRPO)
    theirs = trl.GRPOConfig
    ours = made.first
    assert (ours.group_size, ours.temperature, ours.beta) == (theirs.num_generations, theirs.temperature, theirs.beta)
    assert (ours.grpo_loss, ours.learning_rate, ours.batch_size) == (theirs.loss_type, theirs.learning_rate, 1)
    assert made.spec.sweep.generation.max_new_tokens == theirs.max_completion_length

    Path("checks.py").write_text("def tidy(completions, **kwargs): return [0.0] * len(completions)")
    config = {"reward_funcs": ["checks.tidy", "get_soft_overlong_punishment"], "reward_weights": [2, 0.5]}
    config |= {"use_peft": True, "beta": 0.04, "loss_type": "dr_grpo", "num_generations": 4, "top_p": 0.9}
    config |= {"gradient_accumulation_steps": 2, "use_vllm": True, "epsilon_high": 0.28, "top_k": 0}
    made = Converted(GRPO | config, "--gpus", "2", folder="second")
    assert (made.first.batch_size, made.first.beta, made.first.rewards) == (8, 0.04, {"tidy": 2, "overlong": 0.5})
    assert made.spec.metrics["tidy"].reward == "../checks.py:tidy"
    lost = Path(made.path).read_text().partition("Not carried over:")[2].partition("study:")[0]
    assert "top_p" in lost and lost.count("no such setting") == 1
    cli("check", made.path)
