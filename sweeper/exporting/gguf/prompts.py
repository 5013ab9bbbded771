"""Makes llama.cpp put a prompt, and end an answer, as training did. Left alone, it has rules of its own for both."""

import json
from dataclasses import dataclass
from typing import Any

from sweeper.data.chat import templates
from sweeper.data.chat.contents import Message
from sweeper.data.prepared import Prepared

# llama-server gives every template these. Training gave none, so they had the template's own values or the spec's.
_SET_BY_SERVER = ("enable_thinking", "date_string", "datetime")
_SPACE = "\u2581"  # as SentencePiece writes it


@dataclass(frozen=True)
class TokenRules:
    """Says how training made tokens of a prompt, and at which tokens an answer ended."""

    tokenizer: Any
    adds_bos: bool
    is_chat: bool
    stop_tokens: list[int]

    @classmethod
    def of(cls, prepared: Prepared, tokenizer: Any) -> "TokenRules":
        bos = [tokenizer.bos_token_id]
        begins_with_bos = prepared.split("eval")[0].ids[:1].tolist() == bos
        is_chat = prepared.read_summary().chat is not None
        adds_bos = begins_with_bos and templates.leading_ids(tokenizer) == bos
        return cls(tokenizer, adds_bos, is_chat, prepared.stop_tokens(tokenizer))

    def without_bos(self, prompt: str) -> str:
        """Returns the text that a server must be given, if it adds BOS itself."""
        if self.adds_bos:
            return prompt.removeprefix(self.tokenizer.bos_token)
        return prompt

    def trained_ids(self, prompt: str) -> list[int]:
        ids = list(self.tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"])
        if self.adds_bos and not prompt.startswith(self.tokenizer.bos_token):
            return [self.tokenizer.bos_token_id, *ids]
        return ids

    def metadata(self) -> dict[str, bool | int]:
        """Returns the same rules as a GGUF file's metadata."""
        metadata: dict[str, bool | int] = {
            "add_bos_token": self.adds_bos,
            "add_eos_token": False,
            "add_space_prefix": self._adds_space(),
        }
        metadata |= dict(zip(("eot_token_id", "eom_token_id"), self.stop_tokens, strict=False))
        return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}

    def _adds_space(self) -> bool:
        """Tells whether a space goes before each stretch of text. In a chat, those begin after a special token."""
        text = f"{self.tokenizer.eos_token}a" if self.is_chat else "a"
        return _SPACE in "".join(self.tokenizer.tokenize(text))


def system_message(messages: list[Message]) -> Message | None:
    return messages[0] if messages[0]["role"] == "system" else None


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content)


def served_template(template: str | dict[str, str], system: Message | None) -> str | dict[str, str]:
    """Returns the chat template with training's variables, and with `system` for a conversation that has none."""
    if isinstance(template, dict):
        return {name: str(served_template(source, system)) for name, source in template.items()}
    lines = [f"{{%- set {name} = undefined_as_in_training %}}" for name in _SET_BY_SERVER if name in template]
    if "tools" in template:  # transformers passes None where there are none, and llama-server nothing
        lines.append("{%- set tools = tools if tools is defined else none %}")
    if system:
        lines += [
            "{%- if messages and messages[0]['role'] != 'system' %}",
            f"{{%- set messages = [{json.dumps(system, ensure_ascii=False)}] + messages %}}",
            "{%- endif %}",
        ]
    return "\n".join([*lines, template])
