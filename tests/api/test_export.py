"""An export is the model that won: by its card's own code, it sees its training ids, stops, and has its score."""

import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
from pytest import approx

import sweeper
from sweeper.spec import load_spec
from sweeper.spec.inputs import chat_templates
from tests.support import reference, tiny
from tests.support.commands import cli, cli_json, write_spec

GATES = [{"prompt": f"Is gate {number} open?", "completion": "It is open."} for number in range(40)]
MARKERS = ["<|im_start|>", "<|im_end|>"]
CHATML = chat_templates.named("chatml")


def run_card(folder, question=None, until=None):
    """Runs the card's code, with `question(tokenizer)` for its stand-in. Returns its variables, and what it printed."""
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    if until:
        code = code.partition(until)[0]
    printed = []
    names = {"ask": question, "print": printed.append}
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: False):  # that CPU kernel rounds fp32 to bf16
        exec(re.sub(r"question = '.*'", "question = ask(tokenizer)", code) if question else code, names)
    return names | {"printed": printed}


def is_adapter(folder):
    return Path(folder, "adapter_config.json").exists()


def tuned(model, rows=GATES, /, **sections):
    train = {"epochs": 4, "learning_rate": 1e-2, "batch_size": 4} | sections.pop("train", {})
    data = {"format": "chat"} | sections.pop("data", {})
    spec = tiny.spec_for(model, tiny.write_jsonl("rows.jsonl", rows), train=train, data=data, **sections)
    return sweeper.run(write_spec(spec))


def assert_is_the_winner(study, merge, said="It is open.", loss=1e-4):
    folder = "merged" if merge else "unasked"
    options = ["--merge"] if merge else []
    done = cli_json("export", "spec.yaml", folder, *options)
    ran = run_card(folder, lambda tokenizer: "Is gate 7 open?")
    asked = ran["inputs"]["input_ids"][0].tolist()
    examples = reference.examples_of(study, "eval")
    prompts = [
        example["input_ids"][: next(at for at, label in enumerate(example["labels"]) if label != -100)]
        for example in examples + reference.examples_of(study, "train")
    ]
    assert asked in prompts and ran["printed"] == [said] and len(ran["answer"]) < 20
    claimed = float(re.search(r"\| eval_loss \| (\S+)", Path(folder, "README.md").read_text())[1])
    assert reference.score(ran["model"], examples) == approx(claimed, abs=2e-4)
    assert claimed <= done["eval_loss"] + loss
    assert json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"][0] == ran["answer"][-1]
    if not is_adapter(folder):  # with nothing but the folder to say where to stop
        assert len(ran["model"].generate(**ran["inputs"], max_new_tokens=99)[0]) == len(asked) + len(ran["answer"])
    return ran


def with_untrained_markers(folder, **changes):
    import torch
    import transformers

    tokenizer = tiny.build_tokenizer("mistral")
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = CHATML
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.build_model("mistral", folder, vocab_size=len(tokenizer), **changes)
    )
    with torch.no_grad():
        model.get_input_embeddings().weight[-2:] = model.get_output_embeddings().weight[-2:] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


EXACT = {"quantization": "none"}


@pytest.mark.integration
def test_a_named_template_on_a_base_model_stops_at_its_own_marker(models):
    study = tuned(models("mistral"), model=EXACT | {"chat_template": "chatml"}, data={"system": "Be brief."})
    assert assert_is_the_winner(study, merge=False)["tokenizer"].eos_token == "<|im_end|>"
    assert not is_adapter("unasked")  # the markers' embeddings were trained


@pytest.mark.exports
@pytest.mark.parametrize("setup", ["added", "untrained", "untrained and tied", "no template"])
def test_every_kind_of_template_gives_an_export_that_stops(models, setup):
    if setup.startswith("untrained"):
        study = tuned(with_untrained_markers("base", tie_word_embeddings="tied" in setup), model=EXACT)
    else:
        added = {"chat_template": CHATML, "added_tokens": MARKERS} if setup == "added" else {}
        study = tuned(models("mistral"), model=EXACT | added)
    assert_is_the_winner(study, merge=False)
    assert is_adapter("unasked") == (setup == "no template")  # the others train the embeddings of some tokens


@pytest.mark.exports
@pytest.mark.parametrize(
    ("layers", "tied"),
    [
        pytest.param(["embed_tokens"], True, id="embed_tokens-tied"),
        pytest.param(["lm_head"], True, id="lm_head-tied"),
        pytest.param(["embed_tokens", "lm_head"], True, id="both-tied"),
        pytest.param(["embed_tokens"], False, id="embed_tokens-untied"),
        pytest.param(["lm_head"], False, id="lm_head-untied"),
    ],
)
def test_adapters_on_the_embeddings_train_and_merge(layers, tied):
    targets = {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", *layers]}
    base = tiny.build_model("mistral", "base", tie_word_embeddings=tied)
    study = tuned(base, model=EXACT | {"chat_template": "chatml"}, train=targets)
    assert_is_the_winner(study, merge=False)
    assert not is_adapter("unasked")


@pytest.mark.exports
@pytest.mark.parametrize(
    ("kind", "train"),
    [("mistral", {"use_dora": True}), ("t5", {"target_modules": ["q", "v"], "modules_to_save": ["lm_head"]})],
    ids=["dora", "a tied T5's whole output layer"],
)
def test_an_adapter_that_servers_refuse_is_exported_merged(models, kind, train):
    study = tuned(models(kind), model=EXACT, train=train, data={"format": "completion"})
    assert "not all servers load" in cli("export", "spec.yaml", "out").stdout and not is_adapter("out")
    loss = reference.score(run_card("out", until="output = ")["model"], reference.examples_of(study, "eval"))
    assert loss == approx(study.best().eval_loss, abs=1e-4)


@pytest.mark.exports
def test_an_adapter_on_the_output_layer_learns_what_a_bare_loop_does(models):
    study = tuned(models("mistral"), train={"target_modules": ["q_proj", "lm_head"], "epochs": 1})
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)


@pytest.mark.parametrize(
    ("targets", "words"), [("[q_proj, lm_haed]", "lm_haed matches no layer"), ("'.*mlp.*'", "takes no adapter")]
)
@pytest.mark.integration
def test_check_refuses_targets_that_would_fail_every_trial(models, targets, words):
    spec = write_spec(tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", GATES)))
    assert words in cli("check", spec, "--set", f"train.target_modules={targets}", code=2).stderr


@pytest.mark.exports
@pytest.mark.parametrize(("kind", "quantization"), [("mistral", "nf4"), ("gpt2", "nf4"), ("mistral", "int8")])
def test_a_quantised_winner_keeps_its_score_when_merged(models, kind, quantization):
    sweep = {"metric": "exact_match", "evaluate_at": [1], "generation": {"max_new_tokens": 16}}
    study = tuned(models(kind), model={"quantization": quantization}, sweep=sweep)
    assert_is_the_winner(study, merge=True, loss=1e-4 if quantization == "nf4" else 0.01)
    assert "| exact_match | 1.0000 |" in Path("merged/README.md").read_text()
    if (kind, quantization) == ("mistral", "nf4"):
        said = cli("export", "spec.yaml", "again", "--merge").stdout
        assert "exact_match 1.0000 before merging, 1.0000 after" in said and "dequantised" in said
    cli("export", "spec.yaml", "adapter")
    ran = run_card("adapter", lambda tokenizer: "Is gate 7 open?")
    assert ran["printed"] == ["It is open."] and ran["model"].is_quantized


@pytest.mark.exports
@pytest.mark.parametrize("quantization", ["nf4", "none"])
def test_a_base_that_was_saved_in_4_bits_is_merged_dequantised(models, quantization):
    reference.load_base(load_spec(tiny.spec_for(models("mistral"), __file__))).save_pretrained("base")
    tiny.build_tokenizer("mistral").save_pretrained("base")
    assert_is_the_winner(tuned("base", model={"quantization": quantization}), merge=True)
    assert "quantization_config" not in Path("merged/config.json").read_text()


@pytest.mark.exports
@pytest.mark.parametrize("kind", ["mistral", "t5"])
def test_the_card_shows_how_prompts_were_built(models, kind):
    rows = [{"gate": str(number), "the state": "open", "said": " It is open."} for number in range(40)]
    template = {"prompt": "Is gate {{ gate }} {{ row['the state'] }}?\n", "completion": "{{ said }}"}
    tuned(models(kind), rows, model=EXACT, data={"format": "completion", "template": template})
    cli("export", "spec.yaml", "out")
    ran = run_card("out")
    asked = "Is gate Your gate Your the state?\n"
    assert ran["tokenizer"].decode(ran["inputs"]["input_ids"][0]) == (f"{asked}</s>" if kind == "t5" else f"<s>{asked}")
    assert ran["printed"] == [" It is open."] or kind == "t5"


@pytest.mark.exports
def test_a_full_fine_tune_stops_too(models):
    study = tuned(models("mistral"), model={"chat_template": "chatml"}, train={"method": "full", "learning_rate": 3e-3})
    assert_is_the_winner(study, merge=False)
    shutil.rmtree("sweeps/tiny/tokens")
    cli("export", "spec.yaml", "without-tokens")
    assert run_card("without-tokens", lambda tokenizer: "Is gate 7 open?")["printed"] == ["It is open."]
    for name in ("generation_config.json", "chat_template.jinja"):
        assert Path("without-tokens", name).read_text() == Path("unasked", name).read_text()


@pytest.mark.integration
def test_one_step_is_not_all_warm_up_and_its_export_is_whole_readable_and_uncapped(models):
    before = os.umask(0o027)
    try:
        data = {"format": "auto", "max_train_examples": 4}
        study = tuned(models("mistral"), GATES[:8], train={"epochs": 1, "batch_size": 16}, data=data)
        cli("export", "spec.yaml", "out")
    finally:
        os.umask(before)
    assert study.verdict()["gain"] > 0.01
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)
    weights = Path(study.best().weights, "adapter_model.safetensors")
    assert {path.stat().st_mode & 0o777 for path in [*Path("out").iterdir(), weights]} == {0o640}
    assert load_spec("out/sweep.yaml").data.max_train_examples is None
    weights.write_bytes(weights.read_bytes()[:500])
    for more in ([], ["--merge"]):
        assert "is damaged" in cli("export", "spec.yaml", "cut", *more, code=1).stderr
    assert not list(Path().glob("*cut*"))


@pytest.mark.exports
def test_the_card_gives_the_score_of_the_weights_that_confirm_retrained(models):
    study = tuned(models("mistral"), model=EXACT, train={"epochs": 1})
    shutil.rmtree(study.best().weights)
    sweeper.confirm("spec.yaml", top=1, seeds=2)
    done = cli_json("export", "spec.yaml", "out")
    loss = reference.score(run_card("out")["model"], reference.examples_of(study, "eval"))
    assert done["eval_loss"] == approx(loss, abs=1e-4) != study.best().eval_loss
