"""Writes the part of a GGUF file's card that starts a server, and asks it one question as training would have."""

import json
import shlex
from typing import Any

from sweeper.exporting.card.markdown import code_block
from sweeper.exporting.interface import Served
from sweeper.exporting.usage import Usage
from sweeper.spec.settings import Spec


def use(spec: Spec, usage: Usage, served: Served) -> list[str]:
    _, data = spec.built_in()
    path = "completions"
    request: dict[str, Any] = {"prompt": usage.bare_prompt(data)}
    if usage.chat:
        path = "chat/completions"
        request = {"messages": usage.chat.messages}
    body = json.dumps(request | {"temperature": 0, "max_tokens": usage.max_new_tokens}, ensure_ascii=False)
    paragraphs = [
        "In this folder, start llama.cpp's server, and ask it from another terminal:",
        code_block("sh", f"llama-server --model {served.file}"),
        code_block("sh", f"curl http://127.0.0.1:8080/v1/{path} --json {shlex.quote(body)}"),
        "Or load it into Ollama:",
        code_block("sh", "ollama create tuned --file Modelfile\nollama run tuned"),
    ]
    if template := (data.template or {}).get("prompt"):
        paragraphs += ["Training made each question from a row by this template:", code_block("jinja", template)]
    return paragraphs
