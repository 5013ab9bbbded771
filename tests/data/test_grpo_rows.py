"""Rows that need only a prompt: their tokens, their references, and what a reward function is given of them."""

from pathlib import Path

import pytest

from sweeper import InputError
from sweeper.api.data import prepare_data
from sweeper.data.questions import AskedRows
from tests.support import templates, tiny

ASKED = [{"role": "user", "content": "Half of 8?"}]
FOUR = {"role": "assistant", "content": "4"}
LONG = [{"role": "system", "content": "Count."}, *ASKED, FOUR, {"role": "user", "content": "And again?"}]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return templates.model_with(templates.source("qwen2_5"), tmp_path_factory.mktemp("chatty"))


def prepared(model, rows, reward="json_valid", **data):
    file = rows if isinstance(rows, str) else tiny.write_jsonl("rows.jsonl", rows)
    data = {"train": file, "eval": file, "overlap": "keep"} | data
    return prepare_data({"model": {"name": model}, "data": data, "train": {"objective": "grpo", "rewards": reward}})


@pytest.mark.parametrize(
    ("row", "data", "messages", "given", "reference"),
    [
        ({"prompt": ASKED}, {}, ASKED, ASKED, ""),
        ({"prompt": LONG, "solution": "2"}, {}, LONG, LONG, "2"),
        ({"prompt": ASKED, "completion": [FOUR]}, {}, ASKED, ASKED, "4"),
        ({"messages": [*ASKED, FOUR]}, {}, ASKED, ASKED, "4"),
        ({"messages": ASKED, "ground_truth": 4}, {}, ASKED, ASKED, "4"),
        ({"question": "Half of 8?", "answer": "4"}, {}, ASKED, "Half of 8?", "4"),
        ({"Problem": "Half of 8?", "solution": "8 / 2", "answer": "4"}, {"format": "chat"}, ASKED, ASKED, "4"),
        ({"instruction": "Half of 8?", "ground_truth": ["assert f() == 4"]}, {}, ASKED, "Half of 8?", ""),
        (
            {"task": "Half of 8?", "gold": 4},
            {"columns": {"prompt": "task", "completion": "gold"}},
            ASKED,
            "Half of 8?",
            "4",
        ),
        ({"n": 8}, {"template": {"prompt": "Half of {{ n }}?"}}, ASKED, "Half of 8?", ""),
    ],
)
def test_a_prompt_has_the_tokens_of_inference_and_keeps_its_rows_form(chatty, row, data, messages, given, reference):
    tokens = prepared(chatty, [row], **data)
    split = tokens.split("train")
    tokenizer = templates.tokenizer_for(templates.source("qwen2_5"))
    example = split[0]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert example.ids[: example.prompt_length].tolist() == expected
    assert tokenizer.decode(example.ids[example.mask]) == (reference and f"{reference}<|im_end|>")
    for question in (AskedRows(split)[0], *tokens.questions("eval", 9)):
        assert (question.given, question.reference, Path(question.place).name) == (given, reference, "rows.jsonl:1")
        assert row.items() <= question.columns.items()
    assert "not read" not in str(tokens.read_summary().warnings())  # the other columns are the rewards'


def test_a_table_may_hold_messages_and_a_row_without_a_prompt_is_dropped_and_counted(chatty):
    Path("rows.csv").write_text(f'Prompt;Answer\n"{ASKED}";4\n;5\nTwice 3?;\n', encoding="utf-16")
    tokens = prepared(chatty, str(Path("rows.csv").absolute()))
    asked = AskedRows(tokens.split("train"))
    assert [(asked[row].given, asked[row].reference) for row in range(2)] == [(ASKED, "4"), ("Twice 3?", "")]
    assert "1 rows were dropped: they have no prompt" in str(tokens.read_summary().warnings())


@pytest.mark.parametrize(
    ("rows", "reward", "message"),
    [
        (
            [{"prompt": "a", "answer": "1"}, {"prompt": "b"}],
            "math",
            "rows.jsonl:2: this row has no reference, which math",
        ),
        ([{"prompt": [*ASKED, FOUR]}], "json_valid", "rows.jsonl:1: the prompt ends with an assistant's turn"),
        ([{"riddle": "a"}], "json_valid", "The roles are prompt or messages"),
    ],
)
def test_rows_that_cannot_be_rewarded_are_refused_by_their_place(chatty, rows, reward, message):
    with pytest.raises(InputError, match=message):
        prepared(chatty, rows, reward)
