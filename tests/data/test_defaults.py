"""With only a model and a file: no held-out row is trained on, no answer is cut, and questions go in the template."""

import json
from pathlib import Path

import pytest

from sweeper import InputError
from sweeper.api.data import prepare_data, prepare_variants
from sweeper.data.questions import most_new_tokens
from sweeper.spec import load_spec
from tests.support import templates, tiny
from tests.support.commands import cli, cli_json, write_spec

TEMPLATE = "{# <|user|> #}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def model(template=None, context=4096):
    """A folder without weights, with or without a chat template."""
    folder = Path(templates.model_with(template or "", f"model-{bool(template)}-{context}"))
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def prepared_from(rows, name=None, train=None, **data):
    source = rows if isinstance(rows, str) else tiny.write_jsonl("rows.jsonl", rows)
    return prepare_data({"model": {"name": name or model()}, "data": {"train": source, **data}, "train": train or {}})


def texts(prepared, split):
    tokenizer, examples = tiny.build_tokenizer("mistral"), prepared.split(split)
    return [tokenizer.decode(examples[row].ids, skip_special_tokens=True) for row in range(len(examples))]


def texts_of(rows):
    return [row["prompt"] + row["completion"] for row in rows]


def notes(prepared):
    return "\n".join(prepared.read_summary().warnings())


def sizes(prepared):
    summary = prepared.read_summary()
    return [summary.train.examples, summary.eval.examples, summary.test.examples if summary.test else 0]


def test_rows_of_eval_and_test_are_not_trained_on_and_are_counted():
    rows = tiny.pairs(30)
    held_out = {"eval": tiny.write_jsonl("a.jsonl", rows[20:26]), "test": tiny.write_jsonl("b.jsonl", rows[24:])}
    prepared = prepared_from(rows, **held_out)
    assert texts(prepared, "train") == texts_of(rows[:20])
    assert texts(prepared, "eval") == texts_of(rows[20:26])
    assert texts(prepared, "test") == texts_of(rows[26:])  # the two that also rank the trials are no test
    assert "data.train: 10 examples are left out" in notes(prepared)
    assert "data.test: 2 examples are left out" in notes(prepared)
    assert texts(prepared_from(rows, overlap="keep", **held_out), "train") == texts_of(rows)


def test_a_share_for_eval_is_not_taken_from_the_rows_of_a_test_file():
    rows = tiny.pairs(50)
    prepared = prepared_from(rows, test=tiny.write_jsonl("test.jsonl", rows[10:]))
    assert sizes(prepared) == [8, 2, 40]


def test_training_only_on_the_eval_rows_is_an_error_that_names_keep():
    with pytest.raises(InputError, match=r"none is left.*data\.overlap: keep"):
        prepared_from(tiny.pairs(10), eval="rows.jsonl")


@pytest.mark.parametrize("source", ["data/*.jsonl", "data"])
def test_a_glob_or_a_folder_leaves_out_the_files_of_eval_and_test(source):
    rows = tiny.pairs(30)
    Path("data").mkdir()
    for name, part in (("a", rows[:10]), ("b", rows[10:20]), ("c", rows[20:])):
        tiny.write_jsonl(f"data/{name}.jsonl", part)
    prepared = prepared_from(source, eval="data/b.jsonl", test="data/c.jsonl", max_eval_examples=2)
    assert texts(prepared, "train") == texts_of(rows[:10]) and prepared.read_summary().rows["train"] == 10
    assert "leaves out the files of data.eval and data.test: b.jsonl, c.jsonl" in notes(prepared)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (30, [24, 6, 0]),
        (700, [600, 100, 0]),
        (999, [899, 100, 0]),
        (1000, [850, 100, 50]),
        (12_000, [10_500, 1000, 500]),
    ],
)
def test_the_eval_set_is_large_enough_to_rank_by_and_a_test_set_is_held_out(rows, expected):
    prepared = prepared_from(tiny.pairs(rows, longest=2))
    assert sizes(prepared) == expected
    names = list(prepared.read_summary().splits)
    assert len({key for name in names for key in prepared.split(name).keys().tolist()}) == rows


def test_no_test_set_is_held_out_if_it_is_null_or_the_prompts_are_few():
    assert sizes(prepared_from(tiny.pairs(1000, longest=2), test=None)) == [900, 100, 0]
    assert sizes(prepared_from(tiny.pairs(10) * 100)) == [900, 100, 0]


def test_the_test_set_can_be_dumped_if_there_is_one():
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(20))
    dump = ["data", write_spec({"model": {"name": model()}, "data": {"train": rows}}), "--dump", "test"]
    assert len(cli(*dump, "--set", "data.test=0.2").stdout.splitlines()) == 4
    assert "no test set" in cli(*dump, code=2).stderr


def test_variants_hold_out_the_same_eval_and_test_rows():
    spec = {"model": {"name": model()}, "data": {"train": tiny.write_jsonl("rows.jsonl", tiny.pairs(1000, longest=2))}}
    variants = prepare_variants(spec | {"search": {"data.loss_on": ["auto", "all"]}}, (), None, print)
    first, second = variants.by_label.values()
    assert sizes(first) == sizes(second) == [850, 100, 50]
    assert texts(first, "test") == texts(second, "test") and not {*texts(first, "test")} & {*texts(first, "train")}


def test_a_row_may_be_as_long_as_the_models_context():
    rows = [{"prompt": f"{n}:", "completion": " owl" * 1500} for n in range(5)]
    prepared = prepared_from(rows, model(context=2048))
    assert sorted(texts(prepared, "train") + texts(prepared, "eval")) == texts_of(rows)
    assert prepared.read_summary().max_length == 2048 and not notes(prepared)


def test_a_row_whose_answer_does_not_fit_is_dropped_and_losing_many_is_an_error():
    long = [{"prompt": f"Long {n}:", "completion": " owl" * 64} for n in range(3)]
    prepared = prepared_from(tiny.pairs(38) + long[:2], model(context=64))
    assert sorted(texts(prepared, "train") + texts(prepared, "eval")) == sorted(texts_of(tiny.pairs(38)))
    assert "2 rows were dropped as too long" in notes(prepared)
    choices = (
        r"(?s)3 of 41 rows are longer than data.max_length \(the model's context, 64.*rows.jsonl:39.*drop.*truncate"
    )
    with pytest.raises(InputError, match=choices):
        prepared_from(tiny.pairs(38) + long, model(context=64))
    assert sum(sizes(prepared_from(tiny.pairs(38) + long, model(context=64), too_long="drop"))) == 38


def test_long_text_is_split_and_loses_no_target():
    rows = [{"text": f"{n}" + " owl" * 20} for n in range(5)]
    prepared = prepared_from(rows, model(context=8))
    assert sum(prepared.read_summary().splits[name].target_tokens for name in ("train", "eval")) == 5 * 22
    assert prepared.read_summary().train.longest == 8


@pytest.mark.parametrize("limit", [{"max_length": 16}, {"max_completion_length": 8}])
def test_a_long_chat_keeps_the_whole_turns_that_fit(limit):
    rows = [{"messages": [f"{n}", "red", "fox", " owl" * 10, "cat", "blue"]} for n in range(5)]
    prepared = prepared_from(rows, model(TEMPLATE), **limit)
    rest = "</s><|assistant|>«red</s>»"
    marked = templates.marked(prepared)
    assert len(marked) == 4 and {*marked} < {f"<|user|>{n}{rest}" for n in range(5)}
    assert "5 conversations were too long, and keep only the whole turns that fit" in notes(prepared)


def test_a_pair_with_a_long_side_is_dropped_whole_and_a_classifiers_text_is_cut():
    long = {"prompt": "Long:", "chosen": " red", "rejected": " owl" * 64}
    pairs = prepared_from([*tiny.preferences(30), long], model(TEMPLATE, 64), {"objective": "dpo"})
    assert sum(sizes(pairs)) == 30 and "1 rows were dropped as too long" in notes(pairs)
    rows = [row | {"text": row["text"] + " owl" * 64} for row in tiny.labelled(30)]
    labelled = prepared_from(rows, model(context=16), {"objective": "classification"})
    assert sum(sizes(labelled)) == 30 and labelled.read_summary().train.longest == 16


@pytest.mark.parametrize(
    "row",
    [
        lambda asked: {"question": asked, "answer": "red"},
        lambda asked: {"prompt": asked, "completion": "red"},
        lambda asked: {"instruction": asked, "output": "red"},
        lambda asked: {"prompt": asked, "chosen": "red", "rejected": "blue"},
    ],
    ids=["question", "prompt", "alpaca", "preference"],
)
def test_questions_go_in_the_chat_template_of_a_model_that_has_one(row):
    from transformers import AutoTokenizer

    rows, name = [row(f"fox {n}?") for n in range(5)], model(TEMPLATE)
    train = {"objective": "dpo"} if "chosen" in rows[0] else None
    tokenizer = AutoTokenizer.from_pretrained(name)
    chats = ([{"role": "user", "content": f"fox {n}?"}, {"role": "assistant", "content": "red"}] for n in range(5))
    served = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]

    def trained(prepared):
        return sorted(
            split[row].ids.tolist() for split in map(prepared.split, ("train", "eval")) for row in range(len(split))
        )

    assert trained(prepared_from(rows, name, train)) == sorted(served)
    assert trained(prepared_from(rows, name, train, format="bare")) == trained(prepared_from(rows, model(), train))


@pytest.mark.parametrize("prompt", ["<|user|>{}</s><|assistant|>", "<|user|>{}</s><|assistant|>Well,", ""])
def test_a_prompt_that_is_in_the_template_already_or_empty_is_left_as_it_is(prompt):
    rows = [{"prompt": prompt.format(n), "completion": f" red {n}"} for n in range(5)]
    marked = templates.marked(prepared_from(rows, model(TEMPLATE)))
    assert len(marked) == 4 and {*marked} < {f"<s>{row['prompt']}«{row['completion']}</s>»" for row in rows}


def test_generated_answers_get_room_for_their_references():
    def room(words, setting="auto"):
        prepared = prepared_from([{"prompt": f"{n}:", "completion": " owl" * words} for n in range(10)])
        return most_new_tokens(setting, prepared.split("eval"), prepared.questions("eval", 256))

    assert [room(399), room(3), room(399, 20)] == [600, 128, 20]  # each reference ends with EOS
    assert (
        load_spec({"model": {"name": "a/b"}, "data": {"train": "rows.jsonl"}}).sweep.generation.max_new_tokens == "auto"
    )


@pytest.mark.parametrize(("objective", "rate"), [("dpo", 1e-4), ("orpo", 3e-4)])
def test_preferences_default_to_their_measured_learning_rates(objective, rate):
    rows = tiny.write_jsonl("rows.jsonl", tiny.preferences(4))
    spec = load_spec({"model": {"name": "a/b"}, "data": {"train": rows}, "train": {"objective": objective}})
    assert spec.train.learning_rate == rate


@pytest.mark.integration
def test_init_writes_a_budget_and_enough_steps_to_learn_from(models):
    cli("init", "--model", models("gpt2"), "--data", tiny.write_jsonl("rows.jsonl", tiny.pairs(30)))
    spec = load_spec("sweep.yaml")
    examples = cli_json("data", "sweep.yaml")["train"]["examples"]
    assert spec.train.epochs * examples / max(spec.search["batch_size"]) >= 30
    assert spec.sweep.budget and spec.most_trials == float("inf")  # a larger budget is spent in full


def test_the_quickstart_has_a_budget_too():
    cli("init")
    assert load_spec("sweep.yaml").sweep.budget and load_spec("sweep.yaml").most_trials == float("inf")
