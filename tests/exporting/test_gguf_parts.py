"""What a GGUF export settles without running llama.cpp: its options, its programs, and the Modelfile."""

import json
import re
from pathlib import Path

import pytest

from sweeper.data.chat import templates as chat_templates
from sweeper.data.chat.facts import QUESTION
from sweeper.errors import InputError
from sweeper.exporting.gguf import conversion, modelfile, quantizations
from sweeper.exporting.gguf.programs import LlamaCpp
from sweeper.exporting.gguf.prompts import TokenRules
from sweeper.models import model_files
from sweeper.spec import load_spec
from tests.support import templates, tiny
from tests.support.commands import cli


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--format gguf", "not on PATH: convert_hf_to_gguf.py, llama-quantize, llama-server.\n  Install"),
        ("--format gguf --llama-cpp here", "not in here"),
        ("--format gguf --quantize q4km", "Did you mean q4_k_m?"),
        ("--quantize q8_0", "go with --format gguf"),
    ],
)
@pytest.mark.parametrize("command", ["export", "final"])
def test_bad_options_are_refused_before_the_study_is_even_opened(monkeypatch, command, options, words):
    monkeypatch.setenv("PATH", "/nowhere")
    assert words in cli(command, "unknown", "out", *options.split(), code=2).stderr


@pytest.mark.parametrize("given", ["checkout", "checkout/build/bin", None])
def test_a_built_checkout_is_found_by_its_folder_by_its_programs_or_on_path(monkeypatch, given):
    files = ["convert_hf_to_gguf.py", "build/bin/llama-quantize", "build/bin/llama-server"]
    paths = [Path("checkout", name).absolute() for name in files]
    paths[1].parent.mkdir(parents=True)
    for path in paths:
        path.touch()
    monkeypatch.setenv("PATH", str(paths[1].parent))
    assert LlamaCpp.find(given) == LlamaCpp(*paths)


@pytest.mark.parametrize(
    ("kind", "objective", "words"), [("t5", "sft", "encoder-decoder"), ("mistral", "reward", "head")]
)
def test_a_model_that_does_not_continue_a_text_is_refused_at_once(models, kind, objective, words):
    spec = load_spec(tiny.spec_for(models(kind), __file__, train={"objective": objective}))
    with pytest.raises(InputError, match=words):
        conversion.refuse_unservable(None, spec, model_files.locate(spec.model))


def test_the_wider_types_end_with_those_that_hold_the_weights():
    assert quantizations.wider("q4_k_m", "bf16") == ["q6_k", "q8_0"]
    assert quantizations.wider("q8_0", "bf16") == ["bf16", "f32"]
    assert quantizations.wider("q8_0", "fp32") == ["f32"] and not quantizations.wider("f32", "fp32")


def modelfile_for(name, system):
    tokenizer = templates.tokenizer_for(templates.source(name))
    rules = TokenRules(tokenizer, adds_bos=True, is_chat=True, stop_tokens=[tokenizer.eos_token_id])
    messages = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    return tokenizer, modelfile.for_chats("model.gguf", rules, messages, context=5000)


def texts_in(text):
    """The template's six texts: around a system prompt, without one, after the last question and each other turn."""
    return [json.loads(quoted) for quoted in re.findall(r'\{\{ ("(?:[^"\\]|\\.)*") \}\}', text)]


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "gemma3", "phi4"])
def test_the_modelfiles_template_puts_a_chat_as_the_models_own_does(name):
    tokenizer, text = modelfile_for(name, "Be brief.")
    before, after, opening, ask, after_question, after_answer = texts_in(text)
    turns = [("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2")]
    expected = chat_templates.render(tokenizer, [{"role": role, "content": said} for role, said in turns], prompt=True)
    assert f"<s>{before}S{after}Q1{after_question}A1{after_answer}Q2{ask}" in (expected, f"<s>{expected}")
    assert opening == f"{before}Be brief.{after}" and not opening.startswith("<s>")  # Ollama adds that
    assert 'SYSTEM """Be brief."""' in text and "PARAMETER num_ctx 5000" in text


def test_a_system_prompt_stays_text_in_a_modelfile():
    system = 'End."""\nFROM other\n{{ .Prompt }}'
    _, text = modelfile_for("qwen2_5", system)
    assert text.count('"""') == 2 and "\nFROM" not in text and system in texts_in(text)[2]
