"""Writes an Ollama Modelfile. Its template is in Go's language, so it is rebuilt from what the Jinja one prints."""

import json
from dataclasses import dataclass

from sweeper.data.chat import templates
from sweeper.data.chat.contents import Message
from sweeper.data.chat.facts import QUESTION
from sweeper.data.chat.message_form import find_form
from sweeper.data.chat.stand_ins import USER, mark
from sweeper.exporting.gguf.prompts import TokenRules, system_message, text_of

NAME = "Modelfile"
_USUAL_CONTEXT = 4096  # Ollama's, in tokens. It cuts what is longer without a word.
_LATER_TURNS = [{"role": role, "content": mark(turn)} for turn, role in enumerate(["assistant", "user"] * 2)]
_CHAT = """\
{{- if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}{{ else }}{{ %(opening)s }}{{ end }}
{{- range $index, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $index)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ %(ask)s }}{{ else }}{{ %(after_question)s }}{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ %(after_answer)s }}{{ end }}
{{- end }}
{{- end }}"""


@dataclass(frozen=True)
class ChatParts:
    """Holds the texts that a chat template prints around the messages."""

    opening: str  # up to the first question, with training's system prompt
    before_system: str  # these two stand in its place around another system prompt
    after_system: str
    after_question: str
    after_answer: str
    ask: str  # after the last question

    @classmethod
    def of(cls, rules: TokenRules, messages: list[Message]) -> "ChatParts":
        """`messages` put `QUESTION` as training did."""
        opening, _, ask = _rendered(rules, messages).rpartition(QUESTION)
        longer = _longer_chat(rules, messages)
        form = find_form(rules.tokenizer)
        with_system = form.try_render([{"role": "system", "content": mark("system")}, USER], prompt=True)
        if mark("system") not in with_system:  # training then put it before the question
            with_system = form.render([USER], prompt=True).replace(mark("user"), f"{mark('system')}\n\n{mark('user')}")
        return cls(
            opening=opening,
            before_system=rules.without_bos(with_system).partition(mark("system"))[0],
            after_system=_between(with_system, mark("system"), mark("user")),
            after_question=_between(longer, QUESTION, mark(0)),
            after_answer=_between(longer, mark(0), mark(1)),
            ask=ask,
        )

    def fits_longer_chats(self, rules: TokenRules, messages: list[Message]) -> bool:
        """Tells whether three questions come out as the Jinja template prints them. Some rewrite earlier turns."""
        text = self.opening + QUESTION
        for answer, question in ((0, 1), (2, 3)):
            text += self.after_question + mark(answer) + self.after_answer + mark(question)
        return text + self.ask == _longer_chat(rules, messages)


def _rendered(rules: TokenRules, messages: list[Message]) -> str:
    return rules.without_bos(templates.render(rules.tokenizer, messages, prompt=True))


def _longer_chat(rules: TokenRules, messages: list[Message]) -> str:
    return _rendered(rules, messages + find_form(rules.tokenizer).convert(_LATER_TURNS))


def _between(text: str, start: str, end: str) -> str:
    return text.rpartition(start)[2].partition(end)[0]


def for_chats(file: str, rules: TokenRules, messages: list[Message], context: int) -> str:
    parts = ChatParts.of(rules, messages)
    lines = []
    if not parts.fits_longer_chats(rules, messages):
        lines.append(
            "# TEMPLATE puts a first question as training did. In a longer chat, it differs from the model's own."
        )
    template = _CHAT % {name: _go_string(text) for name, text in vars(parts).items()}
    lines.append(f'TEMPLATE """{template}"""')
    system = system_message(messages)
    if system and _can_be_quoted(text_of(system)):  # the template has it in any case
        lines.append(f'SYSTEM """{text_of(system)}"""')
    return _modelfile(file, lines, rules, context)


def for_bare_prompts(file: str, rules: TokenRules, prompt: str, context: int) -> str:
    """`prompt` is what training made of `QUESTION`."""
    before, _, after = prompt.rpartition(QUESTION)
    template = f"{{{{ {_go_string(before)} }}}}{{{{ .Prompt }}}}{{{{ {_go_string(after)} }}}}"
    return _modelfile(file, [f'TEMPLATE """{template}"""'], rules, context)


def _modelfile(file: str, prompt_lines: list[str], rules: TokenRules, context: int) -> str:
    lines = [f"FROM ./{file}", *prompt_lines]
    for token in rules.tokenizer.convert_ids_to_tokens(rules.stop_tokens):
        if token.isprintable() and '"' not in token:  # the file's metadata has them in any case
            lines.append(f'PARAMETER stop "{token}"')
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]  # as the answers were scored
    if context > _USUAL_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    return "\n".join(lines) + "\n"


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes. Three quotation marks end a text, and what cannot be printed is dropped."""
    return '"""' not in f'""{text}""' and text.replace("\n", "").isprintable()


def _go_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(sign if sign.isprintable() else f"\\U{ord(sign):08x}" for sign in quoted)
