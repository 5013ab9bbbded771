"""On every real template: each answer is a target once, nothing else is, and its prompt is the one of inference."""

import copy
import datetime
import itertools
import json
import re

import pytest

from sweeper import InputError
from sweeper.data.notes import Notes
from sweeper.data.rows.formats import RowParser
from sweeper.data.rows.row import Row
from sweeper.data.tokens.completion_encoder import CompletionEncoder
from sweeper.data.tokens.encoder import Encoder
from sweeper.data.tokens.lengths import Limits
from sweeper.spec.settings import Data, Model
from tests.support import templates
from tests.support.commands import ROOT

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "ferry", "description": "Looks it up.", "parameters": SCHEMA}}]


def user(text):
    return {"role": "user", "content": f"HEARD {text}"}


def answer(text, **more):
    return {"role": "assistant", "content": text and f"SAID {text}", **more}


def calls(*numbers):
    functions = ({"name": "ferry", "arguments": {"port": f"SAID call{number}"}} for number in numbers)
    return [{"id": f"call0000{n}", "type": "function", "function": f} for n, f in zip(numbers, functions, strict=True)]


def result(number):
    return {"role": "tool", "content": f"HEARD result{number}", "name": "ferry", "tool_call_id": f"call0000{number}"}


def inline(why, text):
    return {"role": "assistant", "content": f"<think>\nSAID {why}\n</think>\n\nSAID {text}"}


SYSTEM = {"role": "system", "content": "HEARD rules"}
CHATS = {
    "turns": [user("q1"), answer("a1"), user("q2"), answer("a2"), user("q3"), answer("a3")],
    "system": [SYSTEM, user("q1"), answer("a1"), user("q2"), answer("a2")],
    "tools": [user("q1"), answer("", tool_calls=calls(1)), result(1), answer("a1"), user("q2"), answer("a2")],
    "parallel calls": [user("q1"), answer("", tool_calls=calls(1, 2)), result(1), result(2), answer("a1")],
    "text beside a call": [user("q1"), answer("a1", tool_calls=calls(1)), result(1), answer("a2")],
    "reasoning": [user("q1"), answer("a1", thinking="SAID w1"), user("q2"), answer("a2", thinking="SAID w2")],
    "inline reasoning": [user("q1"), inline("w1", "a1"), user("q2"), inline("w2", "a2")],
    "reasoning and tools": [
        *(user("q1"), answer("", thinking="SAID w1", tool_calls=calls(1))),
        *(result(1), answer("a1", thinking="SAID w2")),
    ],
}
# These templates have no place for such a turn. docs/data.md lists them.
REFUSED = {
    "parallel calls": "gptoss|llama3_1|llama3_2",
    "text beside a call": "diffusion_gemma|gemma4_v5|gemma4_v10|llama3_1|llama3_2|muse_glimmer|muse_glimmer_v2",
}
TWINS_REFUSED = {"text beside a call": "(deepseek_r1_distill|deepseek_r1_distill_v2|deepseekv3_v3)_training"}


def tokenise(tokenizer, row, **values):
    """Each answer as its prompt's ids and its own, and the notes."""
    data = Data(train="unused", max_length=100_000)
    notes = Notes()
    model = Model(name="unused", chat_template_args=values)
    limits = Limits.of(data, "completions", {}, tokenizer)
    encoder = CompletionEncoder(Encoder(copy.copy(tokenizer), model, data, limits, notes), encoder_decoder=False)
    try:
        sequences = list(encoder.encode(list(RowParser(data).examples([Row("row", row)]))))
    except InputError as error:
        if fix := re.search(r"chat_template_args: \{(\w+): true\}", str(error)):
            return tokenise(tokenizer, row, **{fix[1]: True})
        raise
    assert len({sequence.key for sequence in sequences}) == 1
    answers = []
    for sequence in sequences:
        for is_target, run in itertools.groupby(range(len(sequence.ids)), key=sequence.mask.__getitem__):
            if is_target:
                places = list(run)
                answers.append((sequence.ids[: places[0]], sequence.ids[places[0] : places[-1] + 1]))
    return answers, values, " ".join(note.what for note in notes.listed())


class NewYear(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2025, 1, 1)


def as_served(tokenizer, messages, tools, **options):
    """With the template as it is shipped, given the first type of content and arguments that it takes."""

    def as_parts(message):
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def with_text_arguments(message):
        listed = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
        return message | ({"tool_calls": listed} if listed else {})

    def without_content(message):
        return with_text_arguments(message) | {"content": message["content"] or None}

    for form in (dict, as_parts, with_text_arguments, without_content):
        try:
            served = tokenizer.apply_chat_template(list(map(form, messages)), tools=tools, **options)
        except Exception:
            continue
        if all(
            word in tokenizer.decode(served["input_ids"]) for word in re.findall(r"HEARD q1|SAID call", str(messages))
        ):
            return served
    return None


def words_of(value, kind):
    return sorted(re.findall(rf"{kind} \w+", str(value)))


@pytest.mark.integration
@pytest.mark.parametrize("name", templates.NAMES)
def test_the_three_rules_hold(name, monkeypatch):
    from transformers.utils import chat_template_utils

    tokenizer = templates.tokenizer_for(templates.source(name))
    for kind, messages in CHATS.items():
        row = {"messages": messages, "tools": TOOLS if "tool_calls" in str(messages) else None}
        if re.fullmatch(f"({REFUSED.get(kind, '')})(_training)?|{TWINS_REFUSED.get(kind, '')}", name):
            with pytest.raises(InputError, match=r"row: the chat template .*model.chat_template"):
                tokenise(tokenizer, row)
            continue
        answers, values, notes = tokenise(tokenizer, row)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, (prompt, target) in zip(turns, answers, strict=True):
            before, said = tokenizer.decode(prompt), tokenizer.decode(target)
            assert words_of(said, "SAID") == words_of(messages[index], "SAID"), kind
            assert "HEARD" not in said and target[-1] in tokenizer.added_tokens_decoder, kind
            assert target.count(target[-1]) == 1 and said.count("</think>") <= 1, kind
            assert words_of(before, "HEARD") == words_of(messages[:index], "HEARD"), kind
            if re.search("were put|written as JSON|made user turns", notes) or "<think>" in str(messages[:index]):
                continue  # the messages themselves were rearranged for this template
            with monkeypatch.context() as patch:
                patch.setattr(chat_template_utils, "datetime", NewYear)
                served = as_served(tokenizer, messages[:index], row["tools"], add_generation_prompt=True, **values)
            assert prompt == served["input_ids"], kind


@pytest.mark.integration
@pytest.mark.parametrize("name", [name for name in templates.NAMES if f"{name}_training" in templates.NAMES])
def test_the_targets_are_those_that_trls_twin_marks(name):
    tokenizer, twin = templates.tokenizer_for(templates.source(name)), templates.source(f"{name}_training")
    for messages in ([user("q1"), answer("a1")], [user("q1"), answer("a1", thinking="SAID w1")]):
        ((_, target),), values, _ = tokenise(tokenizer, {"messages": messages})
        theirs = as_served(tokenizer, messages, None, chat_template=twin, return_assistant_tokens_mask=True, **values)
        marked = tokenizer.decode(list(itertools.compress(theirs["input_ids"], theirs["assistant_masks"]))).strip()
        if words_of(marked, "SAID") != words_of(messages, "SAID") and "thinking" in messages[1]:
            continue  # the twin has no place for reasoning
        ours = tokenizer.decode(target).strip()
        if name.startswith("olmo3"):  # it ends the last turn with EOS, and the twin every turn as the earlier ones
            marked = marked.replace("<|im_end|>", "</s>")
        if name.startswith("phi"):  # generation stops before the EOS that it prints after the whole text
            marked = marked.removesuffix("</s>").strip()
        # Where the prompt opens a reasoning block that the template never prints, twins do as they please.
        assert marked in (ours, ours.removeprefix("</think>").strip(), f"<think>{ours}")


def test_the_manual_lists_every_template_that_is_refused():
    manual = (ROOT / "docs/data.md").read_text()
    for kind, names in REFUSED.items():
        (line,) = (line for line in manual.splitlines() if line.lower().startswith(f"| {kind} "))
        assert sorted(re.findall("`(.*?)`", line)) == sorted(names.split("|"))


# Only the larger models' template closes the reasoning in its prompt.
@pytest.mark.parametrize(("name", "needed"), [("gemma4", {}), ("gemma4_v6", {"enable_thinking": True})])
def test_gemma_4_trains_reasoning_after_the_prompt_that_it_is_served(name, needed):
    tokenizer = templates.tokenizer_for(templates.source(name))
    messages = [user("q1"), answer("a1", reasoning_content="SAID w1")]
    ((prompt, target),), values, _ = tokenise(tokenizer, {"messages": messages})
    assert values == needed
    assert prompt == as_served(tokenizer, messages[:1], None, add_generation_prompt=True, **values)["input_ids"]
    assert tokenizer.decode(target) == "<|channel>thought\nSAID w1\n<channel|>SAID a1<turn|>"


def test_a_template_that_always_closes_the_reasoning_is_named_as_such():
    template = (
        "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|turn>assistant\n<|channel>thought\n<channel|>{% endif %}"
    )
    with pytest.raises(InputError, match=r"cannot render the reasoning of turn 2: its prompt ends with .*<channel\|>"):
        tokenise(templates.tokenizer_for(template), {"messages": [user("q1"), answer("a1", thinking="SAID w1")]})
