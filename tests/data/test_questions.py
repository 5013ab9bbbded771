"""What a model is asked, and the sets of `loss` metrics."""

from pathlib import Path

import pytest

from sweeper.api.data import prepare_data
from sweeper.data.loss_sets import LossSet
from sweeper.data.questions import prompt_ids
from sweeper.errors import InputError
from sweeper.session.inputs import locate_model
from sweeper.spec import load_spec
from tests.support import tiny


def asked(models, rows, **sections):
    path = rows if isinstance(rows, str) else tiny.write_jsonl("rows.jsonl", rows)
    prepared = prepare_data(tiny.spec_for(models("mistral"), path, **sections))
    return prepared, prepared.questions("eval", 100)


def test_each_held_out_row_is_asked_with_its_own_columns(models):
    rows = [row | {"Row Id": n, "cost": 1.5, "tags": ["a"]} for n, row in enumerate(tiny.pairs(30))]
    prepared, questions = asked(models, rows)
    split, tokenizer = prepared.split("eval"), tiny.build_tokenizer("mistral")
    assert sorted(question.row for question in questions) == list(range(9))
    for question in questions:
        row = rows[question.columns["Row Id"]]
        assert question.columns == row | {"row_id": row["Row Id"]}
        assert (question.prompt, question.reference) == (row["prompt"], row["completion"])
        assert prompt_ids(split, question.row).tolist() == tokenizer(row["prompt"])["input_ids"]
    assert prepared.questions("eval", 3) == questions[:3]


def test_a_chat_is_asked_once_for_its_last_answer_even_if_it_became_several_examples(models):
    import transformers

    def chat(n):
        turns = [f"Ask {n}", "<think>\nhm\n</think>\n\nfirst", "More", "<think>\nso\n</think>\n\nlast"]
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]

    model = {"chat_template": "qwen3", "added_tokens": ["<|im_start|>", "<|im_end|>"]}
    prepared, questions = asked(models, [{"messages": chat(n)} for n in range(10)], model=model)
    tokenizer, split = transformers.AutoTokenizer.from_pretrained(prepared.tokenizer), prepared.split("eval")
    assert (len(split), len(questions)) == (6, 3)
    for question in questions:
        served = tokenizer.apply_chat_template(question.columns["messages"][:3], add_generation_prompt=True)[
            "input_ids"
        ]
        assert prompt_ids(split, question.row).tolist() == served
        assert (question.prompt, question.reference.strip()) == (tokenizer.decode(served), "last")


def test_plain_text_is_continued_and_a_reference_loses_its_end_token(models):
    rows = [{"text": f"{n} the red fox runs under the old barn"} for n in range(10)]
    for question in asked(models, rows)[1]:
        assert question.prompt and question.reference and {"text": question.prompt + question.reference} in rows
    rows = [{"prompt": f"{n}: ", "completion": "yes</s>\n"} for n in range(10)]
    assert {question.reference for question in asked(models, rows)[1]} == {"yes"}


def test_a_loss_set_is_read_like_the_studys_rows_or_else_by_its_own_format(models):
    def targets(path):
        data = {"columns": {"prompt": "mr", "completion": "ref"}, "max_length": 8, "loss_on": "completion"}
        spec = load_spec(
            tiny.spec_for(models("mistral"), path, data=data, metrics={"a": {"kind": "loss", "data": path}})
        )
        split = LossSet(spec, locate_model(spec, None), "a", None).prepare(None).split("eval")
        ids = []
        for number in range(len(split)):
            example = split[number]
            ids.extend(example.ids[example.mask])
        return tiny.build_tokenizer("mistral").decode(ids)

    Path("like.csv").write_text("mr,ref\nred, fox\n")
    Path("long.txt").write_text(text := " ".join(tiny.WORDS))
    Path("bad.jsonl").write_text('{"mr": "a", "ref": " b"}\n{"mr": "a"}\n')
    assert targets("like.csv") == " fox</s>" and targets("long.txt") == f"{text}</s>"
    assert targets(tiny.write_jsonl("other.jsonl", [{"question": "owl", "answer": " cat"}])) == " cat</s>"
    with pytest.raises(InputError, match=r"metrics.a.data: .*bad.jsonl:2: this row has no ref"):
        targets("bad.jsonl")
