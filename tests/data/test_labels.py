"""Labels as people publish them."""

import csv
import re
import shlex
import unicodedata
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from sweeper import InputError
from sweeper.api.data import prepare_data
from sweeper.api.init import objective as init_objective
from sweeper.data.rows.examples import label_text
from sweeper.spec import load_spec
from sweeper.spec.loading import as_written
from sweeper.spec.settings import Data
from tests.support import tiny
from tests.support.commands import ROOT, cli

TEXTS = ["a red fox, running", "the old owl sleeps", "a small cat sings", "the river; the hill"]


@pytest.fixture
def read(models):
    def labels_and_notes(file, objective="classification", **data):
        data = {"eval": str(file), "overlap": "keep"} | data
        prepared = prepare_data(tiny.spec_for(models("bert"), str(file), train={"objective": objective}, data=data))
        split = prepared.split("train")
        labels = [split.labels.label(example) for example in range(len(split))]
        return labels, "\n".join(prepared.read_summary().warnings())

    return labels_and_notes


def table(labels, header=("text", "label"), name="rows.csv", delimiter=","):
    rows = [[f"{TEXTS[number % 4]} {number}", label] for number, label in enumerate(labels)]
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows] if header else rows)
    return name


def settings_in(message, opening):
    """Returns the settings that follow these words, as a user would paste them."""
    (text,) = re.findall(rf"{opening}[^\n]*write under \w+:\s+(.*(?:\n    .*)*)", message)
    return YAML(typ="safe").load(text.replace("\n    ", "\n"))


def test_parquet_has_its_class_names_and_its_minus_one_is_no_label(read):
    import datasets

    names = datasets.ClassLabel(names=["sad", "glad", "mad"])
    for feature, labels, objective, expected in [
        (names, [1, 0, -1, 2], "classification", ["glad", "sad", "mad"]),
        (datasets.List(names), [[1, 0], [], [-1], [2]], "multilabel", [("glad", "sad"), (), ("mad",)]),
        (datasets.Value("int64"), [1, -1, -1, 1], "classification", ["1", "-1", "-1", "1"]),
    ]:
        features = datasets.Features({"text": datasets.Value("string"), "label": feature})
        datasets.Dataset.from_dict({"text": TEXTS, "label": labels}, features).to_parquet("rows.parquet")
        found, notes = read("rows.parquet", objective)
        assert found == expected and ("1 rows were dropped: they have no label" in notes) == (len(expected) == 3)


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "\t")])
def test_a_table_without_a_header_is_refused_with_settings_that_read_every_row(read, name, delimiter):
    labels = ["good", "bad", "bad", "good"]
    table(labels, header=None, name=name, delimiter=delimiter)
    with pytest.raises(InputError, match="The header may be missing") as refusal:
        read(name)
    fix = settings_in(str(refusal.value), "If so")
    assert fix == {"header": False, "columns": {"text": 0, "label": 1}} and read(name, **fix)[0] == labels
    found, notes = read(name, header=False)
    assert found == labels and "is read as columns: {text: 0, label: 1}" in notes
    with pytest.raises(InputError, match="header: false"):
        read(name, columns=fix["columns"])


def test_a_workbook_may_lack_a_header_and_a_header_is_never_trained_on(read):
    import openpyxl

    workbook = openpyxl.Workbook()
    for number, text in enumerate(TEXTS):
        workbook.active.append([number, number % 2, text])
    workbook.save("rows.xlsx")
    assert read("rows.xlsx", header=False, columns={"text": 2, "label": 1})[0] == ["0", "1", "0", "1"]
    with pytest.raises(InputError, match="unclear which column is the label"):
        read("rows.xlsx", header=False)
    with pytest.raises(InputError, match=r"rows.csv:1: data.header is false, but this row is a header"):
        read(table(["a", "b"]), header=False, columns={"text": 0, "label": 1})


def test_fasttext_lines_have_their_labels_wherever_they_stand(read, models):
    Path("one.train").write_text("__label__up a red fox\n\nthe old owl __label__down\n__label__up , a cat\nno label\n")
    Path("same.csv").write_text("text,label\na red fox,up\nthe old owl,down\na cat,up\n")
    examples = [
        list(prepare_data(spec).split("train").labelled(False))
        for name in ("one.train", "same.csv")
        for data in [{"eval": name, "overlap": "keep"}]
        for spec in [tiny.spec_for(models("bert"), name, train={"objective": "classification"}, data=data)]
    ]
    assert examples[0] == examples[1] and "1 rows were dropped: they have no label" in read("one.train")[1]
    Path("two.txt").write_text("__label__up __label__new a red fox\n__label__down the old owl\n")
    assert read("two.txt", "multilabel")[0] == [("new", "up"), ("down",)]
    with pytest.raises(InputError, match=r"two.txt:1: .* objective: multilabel"):
        read("two.txt")


@pytest.mark.parametrize(
    ("header", "has_pair"),
    [
        (["label", "text_a"], False),
        (["Quality", "#1 String", "#2 String"], True),
        (["is_duplicate", "question1", "question2"], True),
        (["gold_label", "sentence1", "sentence2"], True),
    ],
)
def test_glues_columns_are_known(models, header, has_pair):
    rows = [header, *([label, "a fox", "an owl"][: len(header)] for label in "01")]
    Path("rows.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    data = {"eval": "rows.tsv", "overlap": "keep"}
    prepared = prepare_data(tiny.spec_for(models("bert"), "rows.tsv", train={"objective": "classification"}, data=data))
    examples = list(prepared.split("train").labelled(False))
    assert [example["labels"] for example in examples] == [0, 1] and ("token_type_ids" in examples[0]) == has_pair


@pytest.mark.parametrize(
    "cells",
    [
        ["joy,thanks", "thanks, joy", "joy", ""],
        ["joy|thanks", "thanks|joy|", "joy", ""],
        ["joy;thanks", "thanks; joy; joy", "joy", " "],
        ['["joy", "thanks"]', '["thanks","joy"]', '["joy"]', "[]"],
        ["['joy' 'thanks']", "('thanks', 'joy')", "['joy']", "[]"],
        ["{joy,thanks}", "[thanks, joy]", "{joy}", "{}"],
    ],
)
def test_joined_labels_are_no_classes_and_are_the_same_set_in_any_order(read, cells):
    with pytest.raises(InputError, match=r"rows.csv:2: .*objective: multilabel") as refusal:
        read(table(cells))
    found, notes = read("rows.csv", "multilabel")
    assert found == [("joy", "thanks"), ("joy", "thanks"), ("joy",), ()] and "1 rows have no labels" in notes
    assert read("rows.csv", **settings_in(str(refusal.value), "really one class"))[0][:3] == cells[:3]


@pytest.mark.parametrize("objective", ["classification", "multilabel"])
def test_labels_that_are_joined_by_spaces_are_refused_but_names_of_two_words_are_not(read, objective):
    with pytest.raises(InputError, match="'joy thanks' looks like several, joined by ' '"):
        read(table(["joy thanks", "joy", "thanks"]), objective)
    found, notes = read(table(["very glad", "glad", "not glad", "credit card"]), objective)
    assert list(map(label_text, found)) == ["very glad", "glad", "not glad", "credit card"] and "label" not in notes


def test_a_comma_in_a_name_is_told_of_and_two_separators_are_refused_with_a_template_that_works(read):
    found, notes = read(table(["Arts, Culture", "Sport"]))
    assert found == ["Arts, Culture", "Sport"] and "objective: multilabel" in notes
    with pytest.raises(InputError, match="unclear which parts them") as refusal:
        read(
            table(["Arts, Culture", "Sport|Arts, Culture"], header=("Text", "All Tags")),
            "multilabel",
            columns={"label": "All Tags"},
        )
    fix = settings_in(str(refusal.value), "If it is")
    assert read("rows.csv", "multilabel", **fix)[0] == [("Arts, Culture",), ("Arts, Culture", "Sport")]


def test_the_manuals_template_makes_a_label_of_one_column_for_each_class(read):
    (block,) = re.findall(r"```yaml\n(data:\n  template.*?)```", (ROOT / "docs/classifiers.md").read_text(), re.DOTALL)
    Path("rows.csv").write_text("id,comment_text,toxic,threat,insult\n7,a fox,1,0,1\n8,an owl,0,0,0\n9,a cat,0,1.0,0\n")
    assert read("rows.csv", "multilabel", **YAML(typ="safe").load(block)["data"])[0] == [
        ("insult", "toxic"),
        (),
        ("threat",),
    ]


def test_a_multi_hot_vector_is_not_taken_for_the_classes_0_and_1(read):
    rows = [{"text": text, "labels": vector} for text, vector in zip(TEXTS, [[0, 1, 1], [1.0, 0.0, 0.0]], strict=False)]
    assert read(tiny.write_jsonl("rows.jsonl", rows), "multilabel")[0] == [("1", "2"), ("0",)]
    assert read(table(["[0. 1. 1.]", "[1 0 0]"]), "multilabel")[0] == [("1", "2"), ("0",)]
    assert read(table(["toxic", ""]), "multilabel")[0] == [("toxic",), ()]
    with pytest.raises(InputError, match="multi-hot"):
        read(table(["[0, 1]", "[1, 1]"]), "multilabel")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["0.4", "2.6", "5", "NaN", ""], [0.4, 2.6, 5]),
        (["0,4", "-2,65", "5"], [0.4, -2.65, 5]),
        (["1200", "3400", "5150", "980", "1e4", "N/A"], [1200, 3400, 5150, 980, 10_000]),
    ],
)
def test_graded_labels_are_no_classes(read, cells, numbers):
    with pytest.raises(InputError, match="objective: regression"):
        read(table(cells))
    assert read("rows.csv", "regression")[0] == numbers


def test_a_number_that_can_be_read_in_two_ways_is_refused_with_a_template_for_each(read):
    for cells, opening, numbers in [
        (["1,200", "35"], "thousands", [1200, 35]),
        (["1.200", "3,5"], "decimals", [1200, 3.5]),
    ]:
        with pytest.raises(InputError, match=r"rows.csv:\d: the .*comma") as refusal:
            read(table(cells), "regression")
        assert (
            read("rows.csv", "regression", **settings_in(str(refusal.value), f"If \\w+ part {opening}"))[0] == numbers
        )
    assert read(table(["1,200.5", "1,000,000", "\N{MINUS SIGN}3"]), "regression")[0] == [1200.5, 1e6, -3]
    for cells, words in [
        (["3 kg", "4"], "not a number"),
        (["1e999", "4"], "not a number"),
        (["4", "4.0"], "two or more"),
    ]:
        with pytest.raises(InputError, match=words):
            read(table(cells), "regression")


@pytest.mark.parametrize(("kind", "offset", "warns"), [("gpt2", 2000, True), ("gpt2", 2, False), ("bert", 2000, False)])
def test_labels_far_from_zero_are_warned_of_where_the_head_has_no_bias(models, kind, offset, warns):
    rows = tiny.write_jsonl("rows.jsonl", tiny.graded(30, offset=offset))
    summary = prepare_data(tiny.spec_for(models(kind), rows, train={"objective": "regression"})).read_summary()
    assert any("no bias" in line for line in summary.warnings()) == warns


def test_a_spreadsheets_total_is_no_example(read):
    Path("rows.csv").write_text("text,score\na fox,1.5\ntotal,4\nan owl,2\nTotal,7.5\n")
    found, notes = read("rows.csv", "regression")
    assert found == [1.5, 4, 2] and "1 rows were dropped: they are a spreadsheet's total" in notes


def test_many_whole_numbers_are_classes_but_not_without_a_word(read):
    found, notes = read(table(list(range(30)) * 3))
    assert len(set(found)) == 30 and "objective: regression" in notes
    assert "regression" not in read(table([1, 2, 3, 4, 5] * 3))[1]


def test_spellings_of_one_label_are_one_class_and_nan_is_none(read):
    name = "café noir"
    spellings = [name, unicodedata.normalize("NFD", name), name.replace(" ", "\xa0"), f"\ufeff{name}"]
    found, notes = read(table([*spellings, "None", "NaN", "nan", " ", "<NA>"]))
    assert found == [name] * 4 + ["None"] and "4 rows were dropped: they have no label" in notes
    Path("rows.jsonl").write_text(
        "".join(f'{{"text": "a", "label": {label}}}\n' for label in ("1", "NaN", "null", "2"))
    )
    assert read("rows.jsonl")[0] == ["1", "2"]


def test_a_multilabel_split_holds_out_a_share_of_each_rare_label(models):
    rows = [
        {"text": f"row {n}", "labels": ["common", f"with {n}"][: 1 + (n < 3)] + ["rare"] * (n >= 90)}
        for n in range(100)
    ]
    spec = tiny.spec_for(models("bert"), tiny.write_jsonl("rows.jsonl", rows), train={"objective": "multilabel"})
    held = prepare_data(spec, ["data.max_train_examples=3"]).read_summary().eval.classes
    assert held == {"common": 30, "rare": 3, "with 0": 0, "with 1": 0, "with 2": 0}


def test_class_weights_rank_by_macro_f1_unless_the_spec_says_otherwise():
    Path("rows.jsonl").touch()

    def loaded(objective="classification", **sections):
        sections["train"] = {"objective": objective} | sections.get("train", {})
        return load_spec({"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}} | sections)

    assert loaded().sweep.metric == "eval_loss"
    assert loaded("multilabel", search={"class_weights": ["none", "balanced"]}).sweep.metric == "macro_f1"
    by_loss = loaded(train={"class_weights": "balanced"}, sweep={"metric": "eval_loss"})
    assert load_spec(as_written(by_loss)).sweep.metric == "eval_loss"
    with pytest.raises(InputError, match="no effect with objective: regression"):
        loaded("regression", train={"class_weights": "balanced"})


@pytest.mark.parametrize(
    ("labels", "objective"),
    [
        (["good", "bad", "good"], "classification"),
        (list(range(77)) * 2, "classification"),
        (["joy"] * 3000 + ["joy,thanks"], "multilabel"),
        (["3,4", "27", "2,3,14"], "multilabel"),
        (["['joy']", "['joy', 'thanks']"], "multilabel"),
        ([0.4, 2.6, 5], "regression"),
        (list(range(1950, 2020)) * 3, "regression"),
    ],
)
def test_init_picks_the_objective_from_the_labels(labels, objective):
    for is_encoder in (True, False):
        guess = init_objective.choose(Data(train=str(Path(table(labels)).absolute())), is_encoder, asked=None)
        assert guess.objective == objective and guess.reason


def test_init_asks_where_a_comma_may_be_decimal_and_takes_a_scored_text_for_a_language_model():
    with pytest.raises(InputError, match="--objective regression or --objective multilabel"):
        init_objective.choose(Data(train=str(Path(table(["3,4", "2"])).absolute())), True, asked=None)
    scored = Data(train=str(Path(table([0.5, 3.5], header=("text", "score"))).absolute()))
    guesses = [init_objective.choose(scored, is_encoder, asked=None).objective for is_encoder in (True, False)]
    assert guesses == ["regression", "sft"]


@pytest.mark.objectives
@pytest.mark.parametrize("header", [("body", "team"), None])
def test_init_names_unknown_columns_and_the_option_that_reads_them(models, header):
    command = ["init", "--model", models("bert"), "--data", table(["desk"] * 40 + ["sales"] * 3, header=header)]
    message = cli(*command, code=2).stderr
    assert ("body, team" if header else "The header may be missing") in message
    said = cli(*command, *shlex.split(message[message.index("--columns") :])).stdout
    assert "The objective is classification, since each row has one of 2 labels" in said
    assert sum(prepare_data("sweep.yaml").read_summary().rows.values()) == 43
    assert load_spec("sweep.yaml").search["class_weights"] == ["none", "balanced"]
