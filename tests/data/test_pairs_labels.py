"""Preference pairs and labelled texts as people publish them, and what a spec may say of them."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from sweeper import InputError
from sweeper.api.data import prepare_data, shown_examples
from sweeper.spec import load_spec
from sweeper.spec.loading import as_written
from tests.support import objectives, templates, tiny
from tests.support.commands import cli, write_spec


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def prepared(model, objective, rows, **data):
    spec = objectives.spec_for(model, objective, rows, data={"eval": "rows.jsonl", "overlap": "keep"} | data)
    return prepare_data(spec)


def marked(tokens):
    """Returns both sides of the first pair as text, with their targets in brackets."""
    (stretches,) = shown_examples(tokens, 1)
    sides = {"chosen": "", "rejected": ""}
    for stretch in stretches:
        sides[stretch["side"]] += f"«{stretch['text']}»" if stretch["target"] else stretch["text"]
    return list(sides.values())


EARLIER = [user("Hi."), bot("Hello."), user("Wet?")]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]} for turn in EARLIER]
CHATS = {
    "messages": {"prompt": EARLIER, "chosen": [bot("Yes.")], "rejected": [bot("No.")]},
    "text answers": {"prompt": EARLIER, "chosen": "Yes.", "rejected": "No."},
    "whole": {"chosen": [*EARLIER, bot("Yes.")], "rejected": [*EARLIER, bot("No.")]},
    "whole, with the prompt": {"prompt": "Wet?", "chosen": [*EARLIER, bot("Yes.")], "rejected": [*EARLIER, bot("No.")]},
    "sharegpt": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "Yes."},
        "rejected": {"from": "gpt", "value": "No."},
    },
    "openai": {
        "input": {"messages": EARLIER, "tools": []},
        "preferred_output": [bot("Yes.")],
        "non_preferred_output": [bot("No.")],
    },
    "cells": {"prompt": json.dumps(EARLIER), "chosen": repr([bot("Yes.")]), "rejected": json.dumps(bot("No."))},
    "alpaca": {"instruction": "Wet?", "input": "", "history": [["Hi.", "Hello."]], "chosen": "Yes.", "rejected": "No."},
}


@pytest.mark.parametrize("template", ["qwen3", "llama3_2"])
@pytest.mark.parametrize("shape", CHATS)
def test_each_shape_of_a_chat_pair_trains_on_its_two_last_answers_as_the_template_writes_them(shape, template):
    model = templates.model_with(templates.source(template), "model")
    tokens = prepared(model, "dpo", [CHATS[shape]], format="chat" if shape == "alpaca" else "auto")
    context = [turn | {"weight": 0} for turn in EARLIER]
    alone = prepared(model, "sft", [{"messages": [*context, bot(text)]} for text in ("Yes.", "No.")])
    assert marked(tokens) == templates.marked(alone) and "Hello." not in "".join(templates.targets(marked(tokens)))
    assert not [line for line in tokens.read_summary().warnings() if "not read" in line]


@pytest.mark.parametrize(
    ("row", "start", "chosen"),
    [
        ({"prompt": "Wet? ", "chosen": "Yes.", "rejected": "No."}, "Wet? ", "Yes."),
        (
            {"system": "Be brief.", "question": "Wet? ", "chosen": "Yes.", "rejected": "No."},
            "Be brief.\n\nWet? ",
            "Yes.",
        ),
        (
            {"instruction": "Wet?", "chosen": "Yes.", "rejected": "No."},
            "### Instruction:\nWet?\n\n### Response:\n",
            "Yes.",
        ),
        ({"chosen": "The sky is green.", "rejected": "The sky is grey."}, "The sky is", " green."),
        ({"prompt": "Trip: ", "chosen": '{"from": "Oslo"}', "rejected": "No."}, "Trip: ", '{"from": "Oslo"}'),
    ],
)
def test_a_text_pair_has_its_prompt_and_its_answer(models, row, start, chosen):
    assert marked(prepared(models("mistral"), "dpo", [row]))[0] == f"<s>{start}«{chosen}</s>»"


def test_pairs_that_teach_nothing_are_dropped_and_counted_once(models):
    long = " red" * 30
    rows = [
        {"prompt": "a", "chosen": f" fox{long}", "rejected": f" owl{long}"},
        {"prompt": "b", "chosen": " c", "rejected": " c "},
    ]
    rows += [
        {"prompt": "d", "chosen": f"{long} fox", "rejected": f"{long} owl"},
        {"prompt": "e", "chosen": " f", "rejected": ""},
    ]
    rows += [{"prompt": None, "chosen": [user("a"), bot("b")], "rejected": [user("c"), bot("b")]}]
    summary = prepared(models("mistral"), "reward", rows, max_length=20, too_long="truncate").read_summary()
    notes = {note.what.split()[-1]: note.count for note in summary.notes if note.source == "train"}
    assert summary.train.examples == 1
    assert notes == {"equal": 1, "truncation": 1, "truncated": 2, "target": 1, "turn": 1}


def test_rows_for_another_objective_get_the_line_to_write(models):
    for row in (CHATS["messages"], CHATS["sharegpt"], CHATS["openai"], CHATS["alpaca"], CHATS["whole"]):
        with pytest.raises(InputError, match=r"(?s)rows.jsonl:1: this row holds a preference pair.* objective: dpo"):
            prepared(models("mistral"), "sft", [row])
    with pytest.raises(InputError, match="Write under train: objective: sft"):
        prepared(models("mistral"), "dpo", tiny.pairs(3))
    with pytest.raises(InputError, match="takes only objective: sft"):
        prepared(models("t5"), "dpo", tiny.preferences(3))
    assert (
        "objective: classification" in prepared(models("mistral"), "sft", tiny.labelled(3)).read_summary().warnings()[0]
    )


def test_the_held_out_share_and_the_samples_are_stratified(models):
    sizes = {"a": 100, "b": 40, "c": 10, "d": 1}
    rows = [{"text": f"{label} {n}", "category": label} for label, size in sizes.items() for n in range(size)]
    summary = prepared(models("bert"), "classification", rows, eval=0.2, test=0.1).read_summary()
    assert summary.eval.classes == {"a": 20, "b": 8, "c": 2, "d": 0} and summary.overlap == 0
    assert summary.test.classes == {"a": 10, "b": 4, "c": 1, "d": 0}
    sampled = prepared(models("bert"), "classification", rows, eval=0.2, max_train_examples=16).read_summary()
    assert sampled.train.classes == {"a": 10, "b": 4, "c": 1, "d": 1}
    assert (
        "\nb      4      8"
        in cli(
            "data",
            write_spec(
                objectives.spec_for(
                    models("bert"), "classification", rows, data={"eval": 0.2, "max_train_examples": 16}
                )
            ),
        ).stdout
    )


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([10, 2, "2.0", -1], ["-1", "2", "10"]),
        ([True, False, "TRUE"], ["false", "true"]),
        (["b ", "007", "b", ""], ["007", "b"]),
    ],
)
def test_labels_keep_their_names_from_json_and_from_csv(models, labels, names):
    rows = [{"text": f"row {n}", "label": label} for n, label in enumerate(labels)]
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Text", "Label"], *(row.values() for row in rows)])
    tokens = prepared(models("bert"), "classification", rows, eval="rows.csv")
    train, held = tokens.split("train"), tokens.split("eval")
    assert train.label_names == names and list(train.labelled(False)) == list(held.labelled(False))
    assert Counter(example["labels"] for example in train.labelled(False)).most_common(1)[0][1] == 2


def test_a_label_that_training_never_sees_is_named(models):
    held = tiny.write_jsonl("held.jsonl", [{"text": "a", "label": "fox"}, {"text": "b", "label": "Owl"}])
    with pytest.raises(InputError, match=r"held.jsonl:2: data.eval has the label 'Owl'.* Did you mean owl"):
        prepared(models("bert"), "classification", tiny.labelled(9), eval=held)
    with pytest.raises(InputError, match="exactly one label"):
        prepared(models("bert"), "classification", [{"text": "a", "labels": [1, 2]}])
    with pytest.raises(InputError, match="needs two or more"):
        prepared(models("bert"), "classification", tiny.labelled(1))


def loaded(objective, **sections):
    Path("rows.jsonl").touch()
    sections["train"] = {"objective": objective} | sections.get("train", {})
    return load_spec(
        {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"} | sections.pop("data", {})} | sections
    )


@pytest.mark.parametrize(
    ("objective", "sections", "words"),
    [
        ("dpo", {"sweep": {"metric": "dpo_loss"}}, "its scale changes with beta"),
        ("dpo", {"sweep": {"metric": "loss"}}, "its scale changes with beta"),
        ("sft", {"search": {"beta": [0.1, 0.2]}}, "set train.objective: dpo or orpo"),
        ("orpo", {"train": {"dpo_loss": "ipo"}}, "no effect with objective: orpo"),
        ("sft", {"sweep": {"metric": "accuracy"}}, "only with train.objective: classification"),
        ("sft", {"data": {"format": "preference"}}, "Set train.objective: dpo or orpo or reward"),
        ("reward", {"metrics": {"chrf": {}}}, "needs a model that generates text"),
        ("classification", {"sweep": {"metric": "perplexity"}}, "has no perplexity"),
        ("dpo", {"search": {"objective": ["dpo", "orpo"]}}, "cannot be searched"),
    ],
)
def test_what_an_objective_cannot_use_is_refused(objective, sections, words):
    with pytest.raises(InputError, match=words):
        loaded(objective, **sections)


def test_each_objective_has_its_own_defaults_and_a_stored_choice_outlasts_them():
    spec = loaded("dpo")
    assert (spec.sweep.metric, spec.sweep.direction, spec.train.learning_rate) == (
        "preference_accuracy",
        "maximize",
        1e-4,
    )
    assert loaded("classification", train={"method": "full"}).train.learning_rate == 4e-5
    by_loss = loaded("dpo", sweep={"metric": "eval_loss"}, train={"learning_rate": 3e-4})
    assert load_spec(as_written(by_loss)) == by_loss
    assert "accuracy" in loaded("sft", metrics={"accuracy": {"kind": "exact_match"}}).measures_of("answers")


@pytest.mark.objectives
@pytest.mark.parametrize(("kind", "objective"), [("mistral", "dpo"), ("bert", "classification")])
def test_init_picks_the_objective_from_the_columns(models, kind, objective):
    cli("init", "--model", models(kind), "--data", tiny.write_jsonl("rows.jsonl", objectives.rows_for(objective)))
    spec = load_spec("sweep.yaml")
    assert spec.train.objective == objective and ("beta" in spec.search) == (objective == "dpo")
    assert ("rejected:" if objective == "dpo" else "3 labels") in cli("data", "sweep.yaml").stdout
