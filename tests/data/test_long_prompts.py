"""A long prompt loses its start and never its question, and a chat loses its oldest turns."""

import pytest

from sweeper import InputError
from sweeper.api.data import prepare_data, shown_examples
from sweeper.data.questions import prompt_ids
from tests.support import objectives, templates
from tests.support.rows import bot, user

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}{# <|user|> <|system|> #}"
)
NOTES = " owl" * 30  # each of these words is one token
SYSTEM = {"role": "system", "content": " blue"}
CHAT = [SYSTEM, user(NOTES), bot(" cat"), user(" red"), bot(" fox"), user(" fox runs")]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return templates.model_with(TEMPLATE, tmp_path_factory.mktemp("chat"))


def prepared(model, objective, row, **data):
    data = {"eval": "rows.jsonl", "overlap": "keep"} | data
    train = {"rewards": ["exact_match"]} if objective == "grpo" else {}
    return prepare_data(objectives.spec_for(model, objective, [row], data=data, train=train))


def shown(tokens):
    (stretches,) = shown_examples(tokens, 1)
    return "".join(f"«{part['text']}»" if part["target"] else part["text"] for part in stretches)


@pytest.mark.parametrize("too_long", ["auto", "truncate"])
def test_both_sides_of_a_pair_keep_the_frame_the_system_prompt_and_the_question(chat_model, too_long):
    row = {"system": " blue", "prompt": f"{NOTES} fox runs", "chosen": " red", "rejected": " cat cat"}
    tokens = prepared(chat_model, "dpo", row, max_prompt_length=10, too_long=too_long)
    prompt = "<s><|system|> blue<|end|><|user|> owl fox runs<|end|><|assistant|>"
    assert shown(tokens) == f"{prompt}« red<|end|>»{prompt}« cat cat<|end|>»"
    assert "1 rows were truncated at their prompt's start" in tokens.read_summary().warnings()[0]


@pytest.mark.parametrize(
    ("objective", "row"),
    [
        ("sft", {"messages": [*CHAT, bot(" red")]}),
        ("dpo", {"prompt": CHAT, "chosen": " red", "rejected": " cat"}),
        ("grpo", {"prompt": CHAT, "answer": " red"}),
    ],
)
def test_a_chat_loses_its_oldest_turns_and_is_asked_as_it_is_trained(chat_model, objective, row):
    from transformers import AutoTokenizer

    tokens = prepared(chat_model, objective, row, max_prompt_length=20)
    tokenizer = AutoTokenizer.from_pretrained(tokens.tokenizer)
    served = tokenizer.apply_chat_template([SYSTEM, *CHAT[3:]], add_generation_prompt=True)["input_ids"]
    assert prompt_ids(tokens.split("train"), 0).tolist() == served
    assert tokens.questions("eval", 1)[0].prompt == tokenizer.decode(served)


@pytest.mark.parametrize(
    ("row", "limit", "expected"),
    [
        ({"system": " blue", "prompt": f"{NOTES} fox", "completion": " red"}, 6, "<s> blue\n\n owl fox« red</s>»"),
        ({"prompt": f"<s>{NOTES} fox", "completion": " red"}, 3, "<s> owl fox« red</s>»"),
        ({"prompt": "ééé fox", "completion": " red"}, 5, "<s>é fox« red</s>»"),
        ({"prompt": f"<|user|>{NOTES} fox<|end|>", "completion": " red"}, 5, "<s><|user|> owl fox<|end|>« red</s>»"),
    ],
)
def test_a_plain_prompt_keeps_bos_its_markers_and_whole_characters(chat_model, row, limit, expected):
    assert shown(prepared(chat_model, "sft", row, format="bare", max_prompt_length=limit)) == expected


@pytest.mark.parametrize("format", ["auto", "bare"])
def test_an_instruction_outlasts_its_history_and_its_long_input(chat_model, format):
    row = {"instruction": " fox runs", "input": f" cat{NOTES * 4} red", "history": [[" blue", " blue"]], "output": " a"}
    tokens = prepared(chat_model, "sft", row, format=format, max_prompt_length=60)
    text = shown(tokens)
    assert " fox runs\n\n" in text and " owl red" in text and "blue" not in text and "cat" not in text
    assert tokens.split("train")[0].prompt_length == 60


def test_an_encoder_decoders_source_keeps_its_end_and_its_eos(models):
    from transformers import AutoTokenizer

    row = {"prompt": f"{NOTES} fox runs", "completion": " red"}
    tokens = prepared(models("t5"), "sft", row, max_length=4, too_long="truncate")
    source = prompt_ids(tokens.split("train"), 0)
    assert AutoTokenizer.from_pretrained(tokens.tokenizer).decode(source) == " owl fox runs</s>"


def test_an_encoder_that_scores_pairs_reads_the_end_of_their_prompt(models):
    row = {"prompt": f"cat{NOTES} fox", "chosen": "red", "rejected": "blue"}
    tokens = prepared(models("bert"), "reward", row, max_prompt_length=3)
    assert tokens.questions("eval", 1)[0].prompt.split() == ["owl", "fox"]


def test_a_prompt_with_no_room_for_its_question_is_not_trained(chat_model):
    row = {"system": NOTES, "prompt": " fox", "completion": " red"}
    with pytest.raises(InputError, match=r"(?s)longer than data.max_prompt_length .* system prompt.* never cut"):
        prepared(chat_model, "sft", row, max_prompt_length=10)
    with pytest.raises(InputError, match=r"(?s)Nothing is left.*1 rows were dropped as too long"):
        prepared(chat_model, "sft", row, max_prompt_length=10, too_long="truncate")


def test_a_chat_is_truncated_inside_its_first_long_answer(chat_model):
    row = {"messages": [" red", " fox", " cat", NOTES, " blue", " red"]}
    tokens = prepared(chat_model, "sft", row, max_completion_length=3, too_long="truncate")
    assert (
        shown(tokens)
        == "<s><|user|> red<|end|><|assistant|>« fox<|end|>»<|user|> cat<|end|><|assistant|>« owl owl owl»"
    )
