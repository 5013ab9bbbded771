"""Exports one GGUF file and an Ollama Modelfile, once llama-server has shown that the file is the trained model."""

import shutil
from dataclasses import replace
from pathlib import Path

from sweeper.data.chat.contents import Message
from sweeper.data.chat.facts import QUESTION
from sweeper.data.chat.message_form import find_form
from sweeper.data.prepared import Prepared
from sweeper.exporting.formats import full, merged
from sweeper.exporting.gguf import conversion, modelfile
from sweeper.exporting.gguf.check import Check
from sweeper.exporting.gguf.prompts import TokenRules, served_template, system_message
from sweeper.exporting.gguf.served_model import context_for
from sweeper.exporting.interface import Exported, Request
from sweeper.exporting.side_files.tokenizer import write_template
from sweeper.exporting.usage import Usage
from sweeper.models import model_files, whole_model
from sweeper.session.inputs import quiet_libraries

_PLAIN_QUESTION: list[Message] = [{"role": "user", "content": QUESTION}]


def write(request: Request) -> Exported:
    llama_cpp = request.options.llama_cpp
    assert llama_cpp is not None
    spec = request.choice.variant.spec
    quantization = request.options.quantization
    prepared = Prepared(request.set_up().variants[request.choice.variant.key].data_path)
    with quiet_libraries():
        rules = TokenRules.of(prepared, model_files.read_tokenizer(prepared.tokenizer, spec.built_in()[0]))

    folder = request.scratch / "model"
    whole = _write_whole_model(request, folder)
    messages, notes = _default_messages(request, whole.usage, rules)
    system = system_message(messages) if messages else None
    if messages:
        write_template(folder, served_template(rules.tokenizer.chat_template, system))
    dtype = whole_model.dtype_of(folder)

    request.say(f"Converting the model to GGUF, in {quantization}.")
    exact = request.scratch / "exact.gguf"
    conversion.convert(llama_cpp, spec, folder, dtype, into=exact)
    shutil.rmtree(folder)  # so that no more than two copies of the weights are on disk
    file = request.folder / f"model-{quantization}.gguf"
    conversion.quantize(llama_cpp, exact, quantization, rules.metadata(), into=file)
    exact.unlink()

    request.say("Checking the file in llama-server.")
    chats = _chats_to_check(whole.usage, system)
    served = Check(request=request, prepared=prepared, rules=rules, chats=chats, dtype=dtype).run(llama_cpp, file)

    context = context_for(request.choice.tokens.split("train"), whole.usage.max_new_tokens)
    if messages:
        text = modelfile.for_chats(file.name, rules, messages, context)
    else:
        text = modelfile.for_bare_prompts(file.name, rules, whole.usage.bare_prompt(spec.built_in()[1]), context)
    (request.folder / modelfile.NAME).write_text(text, encoding="utf-8")
    description = f"A GGUF file in {quantization} of {whole.description[0].lower()}{whole.description[1:]}"
    return replace(whole, description=description, library="gguf", served=served, notes=notes)


def _write_whole_model(request: Request, folder: Path) -> Exported:
    folder.mkdir()
    if request.choice.variant.spec.train.method == "full":
        return full.write(replace(request, folder=folder))
    return merged.write(replace(request, folder=folder))


def _default_messages(request: Request, usage: Usage, rules: TokenRules) -> tuple[list[Message], list[str]]:
    """Returns how the files put a question that comes alone, which is nothing unless the rows are chats, and notes."""
    if usage.chat is None:
        return [], []
    _, data = request.choice.variant.spec.built_in()
    if request.options.push_to_hub and usage.without_row_text(data.system) != usage:
        note = "The rows' system prompt is not in the files, since they are uploaded. Send it with each request."
        return find_form(rules.tokenizer).convert(_PLAIN_QUESTION), [note]
    return usage.chat.messages, []


def _chats_to_check(usage: Usage, default_system: Message | None) -> list[tuple[list[Message], list[Message]]]:
    """Returns what a client may send, each with the messages whose tokens it must get."""
    if usage.chat is None:
        return []
    chats = [(usage.chat.messages, usage.chat.messages)]
    if default_system:
        chats.append((_PLAIN_QUESTION, usage.chat.messages))
    return chats
