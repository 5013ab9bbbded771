"""A GGUF file is the model that won, in llama-server itself, or it is refused and nothing is left."""

import dataclasses
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from pytest import approx

import sweeper
from sweeper.data.chat import templates as chat_templates
from sweeper.exporting.choice import choose
from sweeper.exporting.gguf import conversion
from sweeper.exporting.gguf.check import Check
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.exporting.gguf.prompts import TokenRules, served_template
from sweeper.exporting.gguf.server import serving
from sweeper.launchers.devices import Slot
from sweeper.models import model_files
from sweeper.session.preflight import set_up_for_exporting
from tests.support import llama_cpp, objectives, reference, templates, tiny
from tests.support.commands import background, cli, wait_for

pytestmark = pytest.mark.exports

GGUF = ["--format", "gguf", "--llama-cpp", llama_cpp.FOLDER]
SYSTEM = 'Be "brief".'
ANSWER = "It is open \N{CHECK MARK}"  # three tokens of one byte each, none of which is text
ROWS = [{"prompt": f"Is gate {number} open?", "completion": ANSWER} for number in range(52)]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A base model that learns ChatML, whose markers it does not have."""
    folder = tmp_path_factory.mktemp("gguf")
    sections = {
        "output_dir": str(folder),
        "model": {"chat_template": "chatml", "quantization": "none"},
        "data": {"system": SYSTEM},
        "train": {"epochs": 3, "learning_rate": 2e-3, "batch_size": 4},
        "sweep": {"metric": "exact_match", "evaluate_at": [1], "generation": {"max_new_tokens": 16}},
    }
    rows = tiny.write_jsonl(folder / "rows.jsonl", ROWS[:40])
    return sweeper.run(tiny.spec_for(llama_cpp.build_model(folder / "base"), rows, **sections))


@pytest.fixture(scope="module")
def exported(study, tmp_path_factory):
    return sweeper.export(study, tmp_path_factory.mktemp("exported"), format="gguf", llama_cpp=llama_cpp.FOLDER)


def export(study, *options):
    return ["export", study.name, "out", "--storage", study.store.database.shown, *GGUF, *options]


def test_a_server_that_is_started_by_hand_has_the_tokens_of_training_gives_the_answer_and_stops(study, exported):
    folder = Path(exported["folder"])
    files = ["Modelfile", "README.md", "model-q8_0.gguf", "sweep.yaml", "sweeper.json"]
    assert sorted(path.name for path in folder.iterdir()) == files
    assert exported["next"].endswith(f"llama-server --model {folder}/model-q8_0.gguf")

    question = [{"role": "user", "content": "Is gate 7 open?"}]
    examples = reference.examples_of(study, "train") + reference.examples_of(study, "eval")
    prompts = [
        example["input_ids"][: example["labels"].count(-100) - 1] for example in examples
    ]  # a line break ends it
    with llama_cpp.server(exported["gguf"]["file"]) as ask:
        prompt = ask("/apply-template", messages=question)["prompt"]
        assert SYSTEM in prompt and ask("/tokenize", content=prompt, add_special=True)["tokens"] in prompts
        (reply,) = ask("/v1/chat/completions", messages=question, temperature=0, max_tokens=99)["choices"]
    assert (reply["message"]["content"], reply["finish_reason"]) == (ANSWER, "stop")

    assert re.search(
        r"this file \| trial 0 \| untuned.*\| exact_match \| 1.0000 \| 1.0000 \| 0 ",
        (folder / "README.md").read_text(),
        re.DOTALL,
    )
    modelfile = (folder / "Modelfile").read_text()
    assert f'SYSTEM """{SYSTEM}"""' in modelfile and 'PARAMETER stop "<|im_end|>"' in modelfile


def test_its_loss_in_the_server_is_that_of_transformers_but_for_rounding(study, exported):
    import transformers

    model = reference.reload(study, study.best())
    checked = exported["gguf"]
    loss = reference.score(model, reference.examples_of(study, "eval"))
    assert checked["before"]["eval_loss"] == approx(loss, abs=1e-4)
    assert loss != checked["metrics"]["eval_loss"] == approx(loss, rel=0.1)

    # An answer that it was not taught has a loss worth comparing, and bytes that are far from likely.
    rows = [row | {"completion": "Zu \N{SNOWMAN}"} for row in ROWS[38:]]
    result = sweeper.evaluate(exported["folder"], study, data=rows, llama_cpp=llama_cpp.FOLDER, quiet=True)
    served, trained = (entry["metrics"]["eval_loss"] for entry in result["results"])
    assert served == approx(trained, rel=0.01) and trained > 3

    # Where the server generates half a character, it fails the request. The tokens are then asked for one by one.
    tokenizer = transformers.AutoTokenizer.from_pretrained(study.best().weights)
    example = reference.examples_of(study, "eval")[0]
    first_byte = example["input_ids"].index(tokenizer.convert_tokens_to_ids("<0xE2>"))
    stops = tokenizer.convert_tokens_to_ids(["<|im_end|>"])
    with serving(
        LlamaCpp.find(llama_cpp.FOLDER), Path(checked["file"]), Slot("cpu", 1), context=99, end_token=stops[0]
    ) as server:
        generated = server.generate(example["input_ids"][: first_byte + 1], 9, stops, sequence=0)
    assert generated.has_stopped and generated.tokens == example["input_ids"][first_byte + 1 : -1]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "llama3_1", "olmo3_instruct", "smolvlm"])
def test_the_server_prints_a_real_template_as_training_did_though_it_sets_variables_of_its_own(exported, name):
    from sweeper.data.chat.message_form import find_form

    tokenizer = templates.tokenizer_for(templates.source(name))
    chat_templates.settle(tokenizer, {"enable_thinking": False} if name == "qwen3" else {}, bos=False)
    question = {"role": "user", "content": "Why?"}
    messages = find_form(tokenizer).convert([{"role": "system", "content": 'Say "{{ x }}" %}\n\\'}, question])
    Path("served.jinja").write_text(served_template(tokenizer.chat_template, messages[0]))
    with llama_cpp.server(exported["gguf"]["file"], "--chat-template-file", "served.jinja") as ask:
        served = ask("/apply-template", messages=[question])["prompt"]
    assert served == chat_templates.render(tokenizer, messages, prompt=True).removeprefix("<s>")


def check_of(study, more_stops=()):
    choice = choose(study.store, study.best(), is_named=False)
    setup = set_up_for_exporting(choice.variant, (), print, has_just_trained=False)
    options = SimpleNamespace(quantization="q8_0")
    request = SimpleNamespace(choice=choice, set_up=lambda: setup, say=print, options=options)
    rules = TokenRules.of(choice.tokens, model_files.read_tokenizer(choice.tokens.tokenizer, study.spec.model))
    rules = dataclasses.replace(rules, stop_tokens=[*rules.stop_tokens, *more_stops])
    return Check(request=request, prepared=choice.tokens, rules=rules, chats=[], dtype="fp32")


def test_a_file_with_other_tokens_other_stops_or_endless_answers_fails_the_check(study, exported):
    import gguf

    programs = LlamaCpp.find(llama_cpp.FOLDER)
    file = Path(shutil.copy(exported["gguf"]["file"], "copy.gguf")).absolute()
    check = check_of(study)
    spaced = file.with_name("spaced.gguf")
    conversion.quantize(programs, file, "copy", {"tokenizer.ggml.add_space_prefix": True}, into=spaced)
    with pytest.raises(sweeper.RunError, match="other tokens of 12 of 12 held-out prompts"):
        check.run(programs, spaced)
    question = [{"role": "user", "content": "Why?"}]  # the file gives it a system prompt
    with pytest.raises(sweeper.RunError, match="other tokens of a question in the chat template"):
        dataclasses.replace(check, chats=[(question, question)]).run(programs, file)
    with pytest.raises(sweeper.RunError, match="does not stop at <0x41>"):
        check_of(study, more_stops=check.rules.tokenizer.convert_tokens_to_ids(["<0x41>"])).run(programs, file)

    (output,) = [tensor for tensor in gguf.GGUFReader(file, "r+").tensors if tensor.name == "output.weight"]
    output.data[check.rules.stop_tokens] = 0
    with pytest.raises(sweeper.RunError, match=r"12 of 12 answers would never stop.*\n.*--quantize f32"):
        check.run(programs, file)


def test_a_killed_export_leaves_no_server_and_a_narrow_type_is_refused_for_a_wider_one(study):
    with background(*export(study)) as process:
        wait_for(lambda: any("llama-server" in line for line in llama_cpp.programs_at_work()))
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not llama_cpp.programs_at_work())
    assert list(Path().glob(".out.*/files/*.gguf")) and not Path("out").exists()

    said = cli(*export(study, "--quantize", "Q2_K"), code=1).stderr
    assert "In q2_k" in said and "--quantize q6_k or q8_0" in said
    assert [path.name for path in Path().iterdir()] == ["driver.log"] and not llama_cpp.programs_at_work()


def test_what_llama_cpp_cannot_serve_is_refused_before_any_training(models):
    study = sweeper.run(objectives.spec_for(models("mistral"), "dpo", sweep={"evaluate_at": [1]}))
    said = cli("final", "tiny", "out", "--trial", 0, *GGUF, code=2).stderr
    assert "cannot convert" in said and "pre-tokenizer was not recognized" in said
    assert not list(study.record().folder.path.glob("final*")) and not list(Path().glob("*out*"))
