"""An export loads wherever its base does, and differs from it only in what training changed."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx
from safetensors.torch import load_file

import sweeper
from tests.api.test_export import EXACT, GATES, run_card, tuned
from tests.support import architectures, published, reference, tiny
from tests.support.commands import cli

pytestmark = pytest.mark.exports

MODELS = {"llama": {"chat_template": "chatml"}, "qwen2": {"added_tokens": ["gate"]}, "gemma2": {}}
CHAT = [{"role": "user", "content": "Is gate 7 open?"}, {"role": "assistant", "content": "It is open."}]
TEXT = "Is gate 7 open?"


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """By architecture: the study, and the folder of its merged export."""
    exports = {}
    for kind, model in MODELS.items():
        folder = tmp_path_factory.mktemp(kind)
        rows = tiny.write_jsonl(folder / "rows.jsonl", GATES)
        sections = {"model": EXACT | model, "data": {"format": "chat"}, "output_dir": str(folder)}
        study = sweeper.run(tiny.spec_for(published.build(kind, folder / "base"), rows, **sections))
        exports[kind] = study, sweeper.export(study, folder / "out", merge=True)["folder"]
    return exports


def test_a_merged_export_has_the_same_tokens_and_loss_under_transformers_4_and_5(exported):
    import torch
    import transformers

    under_4 = published.load_with_transformers_4({folder: (CHAT, TEXT) for _, folder in exported.values()})
    for kind, (study, folder) in exported.items():
        trained = transformers.AutoTokenizer.from_pretrained(study.best().weights)
        ids = trained.apply_chat_template(CHAT)["input_ids"]
        examples = reference.examples_of(study, "train") + reference.examples_of(study, "eval")
        assert any(ids[: len(example["input_ids"])] == example["input_ids"] for example in examples)
        batch = torch.tensor([ids])
        loss = reference.reload(study, study.best())(batch, labels=batch).loss.item()

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        under_5 = {
            "chat": tokenizer.apply_chat_template(CHAT)["input_ids"],
            "plain": tokenizer(TEXT)["input_ids"],
            "loss": transformers.AutoModelForCausalLM.from_pretrained(folder)(batch, labels=batch).loss.item(),
            "pad": tokenizer.pad_token_id,
        }
        print(f"{kind}: adapter {loss:.7f}, under 4 {under_4[folder]['loss']:.7f}, under 5 {under_5['loss']:.7f}")
        expected = {"chat": ids, "plain": trained(TEXT)["input_ids"], "pad": trained.pad_token_id}
        assert under_4[folder] == expected | {"loss": approx(loss, abs=5e-5)}, kind
        assert under_5 == expected | {"loss": approx(loss, abs=5e-5)}, kind


@pytest.mark.parametrize(("kind", "new_tokens"), [("llama", 2), ("qwen2", 1), ("gemma2", 0)])
def test_the_configs_are_those_of_the_base_but_for_what_training_changed(exported, kind, new_tokens):
    study, folder = exported[kind]
    config = read(study.spec.model.name, "config.json")
    config["vocab_size"] += new_tokens
    del config["_name_or_path"]
    assert read(folder, "config.json") == config
    assert read(folder, "generation_config.json")["top_k"] == 20
    assert not any(b"/home/author" in file.read_bytes() for file in Path(folder).iterdir())


def test_the_side_files_of_the_base_come_along_and_its_other_files_do_not(exported):
    study, folder = exported["gemma2"]
    base = Path(study.spec.model.name)
    for name in ("tokenizer.model", "tokenizer.json", "special_tokens_map.json"):
        assert Path(folder, name).read_bytes() == (base / name).read_bytes()
    assert not Path(folder, "trainer_state.json").exists()


def test_an_adapters_tokenizer_loads_though_only_the_models_config_named_its_class(exported):
    import transformers

    study, _ = exported["gemma2"]
    sweeper.export(study, "adapter")
    assert read("adapter", "tokenizer_config.json")["tokenizer_class"] == "GemmaTokenizer"
    base, adapter = map(transformers.AutoTokenizer.from_pretrained, (study.spec.model.name, "adapter"))
    assert adapter(TEXT) == base(TEXT)


def test_a_wrapper_whose_text_model_was_tuned_alone_is_exported_whole_with_its_processor():
    import transformers

    tokenizer = tiny.build_tokenizer("mistral")
    text = architectures.CONFIGS["llama4_text"] | {"vocab_size": len(tokenizer), "eos_token_id": 1}
    vision = architectures.VISION | dict.fromkeys(
        ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32
    )
    config = transformers.AutoConfig.for_model("llama4", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("base/preprocessor_config.json").write_text('{"max_patches": 4}')
    Path("base/chat_template.json").write_text('{"chat_template": "not the one that is trained"}')
    study = tuned("base", model=EXACT, train={"target_modules": ["q_proj", "v_proj"]})
    cli("export", "spec.yaml", "out")

    assert read("out", "preprocessor_config.json") == {"max_patches": 4}
    trained = transformers.AutoTokenizer.from_pretrained(study.best().weights).chat_template
    assert read("out", "chat_template.json")["chat_template"] == trained
    wrapper = transformers.AutoModelForImageTextToText.from_pretrained("out")
    assert reference.score(wrapper, reference.examples_of(study, "eval")) == approx(study.best().eval_loss, abs=1e-4)
    untouched = {name: tensor for name, tensor in load_file("base/model.safetensors").items() if "vision" in name}
    assert untouched and all(wrapper.state_dict()[name].equal(tensor) for name, tensor in untouched.items())


def test_a_full_fine_tune_is_built_from_the_files_of_its_base_wherever_that_has_moved():
    study = tuned(published.build("llama", Path("base").absolute()), train={"method": "full", "epochs": 1})
    shutil.move("base", "moved")
    assert "out of reach" in cli("export", "tiny", "out", code=2).stderr
    cli("export", "tiny", "out", "--set", f"model.name={Path('moved').absolute()}")
    assert read("out", "config.json")["rope_theta"] == 5e5
    assert read("out", "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    loss = reference.score(run_card("out", until="output = ")["model"], reference.examples_of(study, "eval"))
    assert loss == approx(study.best().eval_loss, abs=1e-4)
