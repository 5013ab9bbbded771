"""`eval` gives what each model gives one example at a time, on the rows that no target was trained on."""

import json
import math
import shutil
from pathlib import Path

import pytest
import sacrebleu
from pytest import approx

import sweeper
from tests.support import objectives, reference, tiny
from tests.support.commands import cli, cli_json, script_spec

ROWS = tiny.pairs(42)
NEW = tiny.pairs(13, seed=1)
MOST_TOKENS = 6
SCORER = """
def letters(completions, weight, **_):
    return [len(text) * factor for text, factor in zip(completions, weight)]
"""


def weighted(rows):
    return [row | {"weight": 1 + len(row["prompt"]) % 3} for row in rows]


@pytest.fixture(scope="module")
def studies(models, tmp_path_factory):
    """Two studies of one store. The first is QLoRA, and the second brings a scorer."""
    folder = tmp_path_factory.mktemp("studies")
    (folder / "checks.py").write_text(SCORER)
    rows = tiny.write_jsonl(folder / "rows.jsonl", weighted(ROWS))
    sweep = {"evaluate_at": [1], "generation": {"max_new_tokens": MOST_TOKENS}}
    letters = {"letters": {"scorer": f"{folder}/checks.py:letters"}}
    sections = {
        "one": {"metrics": {"chrf": {}}, "train": {"epochs": 3}},
        "two": {"metrics": letters, "model": {"quantization": "none"}, "seed": 7},
    }
    return [
        sweeper.run(tiny.spec_for(models("mistral"), rows, study=name, output_dir=str(folder), sweep=sweep, **own))
        for name, own in sections.items()
    ]


@pytest.fixture
def store(studies, monkeypatch):
    monkeypatch.setenv("SWEEPER_STORAGE", studies[0].store.database.shown)
    return Path(studies[0].spec.output_dir)


def trained_on(study):
    tokenizer = tiny.build_tokenizer("mistral")
    return [row for row in ROWS if reference.tokenised(tokenizer, row) in reference.examples_of(study, "train")]


def one_at_a_time(model, rows, tokenizer=None):
    tokenizer = tokenizer or tiny.build_tokenizer("mistral")
    loss = reference.score(model, [reference.tokenised(tokenizer, row) for row in rows])
    said = reference.answers(model, tokenizer, [tokenizer(row["prompt"])["input_ids"] for row in rows], MOST_TOKENS)
    letters = sum(len(text) * row["weight"] for text, row in zip(said, weighted(rows), strict=True)) / len(rows)
    return {"eval_loss": loss, "perplexity": math.exp(loss), "letters": letters}, said


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "-shm" not in path.name}


@pytest.mark.integration
@pytest.mark.parametrize("ranks", [1, 2])
def test_two_studies_score_on_a_new_file_what_they_do_one_example_at_a_time(studies, store, ranks):
    one, two = studies
    only_second = [row for row in trained_on(two) if row not in trained_on(one)]
    tiny.write_jsonl("later.jsonl", weighted([*NEW[:5], trained_on(one)[0], only_second[0], *NEW[5:]]))
    before = contents(store)
    options = ["--data", "later.jsonl", "--output", "answers.jsonl", "--set", f"resources.devices=cpu:{ranks}"]
    done = cli("eval", "one", "two:0", *options, "--json")
    result = json.loads(done.stdout)
    assert (result["examples"], result["left_out"], result["dropped"]) == (13, 2, 0)
    assert ("cpu:0,1" in done.stderr) == (ranks == 2) and contents(store) == before

    kept = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert [(line["prompt"], line["reference"]) for line in kept] == [tuple(row.values()) for row in NEW]
    assert kept[5]["row"].endswith("later.jsonl:8")
    expected, said = one_at_a_time(reference.load_base(one.spec), NEW)
    assert [line["untuned"] for line in kept] == said
    assert {name: result["untuned"][name] for name in expected} == approx(expected, rel=2e-5)
    for study, entry in zip(studies, result["results"], strict=True):
        expected, said = one_at_a_time(reference.reload(study, study.best()), NEW)
        assert [line["outputs"][entry["target"]] for line in kept] == said
        assert {name: entry["metrics"][name] for name in expected} == approx(expected, rel=2e-5)
        low, high = entry["intervals"]["eval_loss"]
        assert 0 < low < result["untuned"]["eval_loss"] - expected["eval_loss"] < high

    first, second = result["results"]
    chrf = sacrebleu.corpus_chrf([line["outputs"]["two:0"] for line in kept], [[row["completion"] for row in NEW]])
    assert 0 < second["metrics"]["chrf"] == approx(chrf.score)
    paired = second["gain_over_first"]["eval_loss"]
    assert paired["gain"] == approx(first["metrics"]["eval_loss"] - second["metrics"]["eval_loss"])
    assert paired["interval"][0] < paired["gain"] < paired["interval"][1] and first["gain_over_first"] is None


@pytest.mark.exports
def test_an_export_is_scored_without_its_study_and_knows_what_it_was_trained_on(studies):
    import transformers

    one, _ = studies
    sweeper.export(one, "adapter")
    sweeper.export(one, "merged", merge=True)
    shutil.move("merged", "moved")
    result = sweeper.evaluate(["adapter", Path("moved")], data=[*NEW, *trained_on(one)[:3]], quiet=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained("moved")
    losses = [one_at_a_time(model, NEW)[0]["eval_loss"] for model in (reference.reload(one, one.best()), merged)]
    assert (result["examples"], result["left_out"]) == (13, 3)
    assert [entry["metrics"]["eval_loss"] for entry in result["results"]] == approx(losses, abs=1e-4)
    assert sorted(path.name for path in Path().iterdir()) == ["adapter", "moved"]


@pytest.mark.objectives
def test_another_tokenizer_is_compared_only_by_bytes_and_by_answers(studies, store, models):
    rows = tiny.write_jsonl("rows.jsonl", ROWS)
    spec = tiny.spec_for(models("llama"), rows, study="other", sweep={"evaluate_at": [1]})
    Path("other.yaml").write_text(json.dumps(spec))
    other = sweeper.run("other.yaml", storage="other.db")
    result = sweeper.evaluate(studies[0], other, data=NEW, quiet=True)
    entry = result["results"][1]
    assert entry["not_comparable"] == ["eval_loss", "perplexity"]
    assert entry["gain_over_first"].keys() == entry["intervals"].keys() == {"bits_per_byte", "chrf"}
    tokenizer = tiny.build_tokenizer("llama")
    examples = [reference.tokenised(tokenizer, row) for row in NEW]
    targets = sum(label != -100 for example in examples for label in example["labels"])
    bits = reference.score(reference.reload(other, other.best()), examples) * targets / math.log(2)
    assert entry["metrics"]["bits_per_byte"] == approx(bits / sum(len(row["completion"]) for row in NEW), abs=1e-4)


@pytest.mark.objectives
@pytest.mark.parametrize(("kind", "objective"), [("mistral", "dpo"), ("bert", "classification")])
def test_a_studys_own_rows_give_its_eval_scores_since_the_rest_were_trained_on(models, kind, objective):
    study = sweeper.run(objectives.spec_for(models(kind), objective, sweep={"evaluate_at": [1]}))
    result = cli_json("eval", "tiny", "--data", "rows.jsonl")
    count = len(reference.examples_of(study, "eval"))
    assert (result["examples"], result["left_out"]) == (count, 42 - count)
    assert result["results"][0]["metrics"] == approx(
        objectives.scores(study, reference.reload(study, study.best())), rel=1e-4
    )
    assert f"has {count} of these rows, which may flatter it" in result["notes"][0]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("one --data nothing.jsonl", "nothing.jsonl does not exist"),
        ("onee --data later.jsonl", "No study called onee"),
        ("one:7 --data later.jsonl", "one has no trial 7"),
        ("./gone --data later.jsonl", "./gone does not exist"),
        ("folder --data later.jsonl", "not one that sweeper export wrote"),
        ("damaged --data later.jsonl", "sweeper.json is damaged"),
        ("two --data later.jsonl", "both a study and an export's folder"),
        ("two:0 --data later.jsonl", "weight"),
        ("one --data trained.jsonl", "have a prompt that a target was trained on"),
        ("one --data other.csv", "read by the data settings of one"),
        ("one --data later.jsonl --output later.jsonl", "which would be lost"),
        ("one --data later.jsonl --output trained.jsonl", "not a file that eval wrote"),
        ("one --data later.jsonl --output answers.csv", "JSON Lines"),
    ],
)
def test_bad_input_is_named_before_any_model_is_loaded(studies, store, arguments, words):
    tiny.write_jsonl("later.jsonl", NEW)
    tiny.write_jsonl("trained.jsonl", trained_on(studies[0]))
    Path("other.csv").write_text("colour,size\nred,3\n")
    for folder in ("folder", "damaged", "two"):
        Path(folder).mkdir()
    for folder in ("damaged", "two"):
        Path(folder, "sweeper.json").write_text("{")
    refused = cli("eval", *arguments.split(), code=2)
    assert words in refused.stderr and "Scoring" not in refused.stdout


def test_a_study_of_a_script_has_no_model_to_score_or_to_train_again():
    study = sweeper.run(script_spec(sweep={"trials": 1}))
    with pytest.raises(sweeper.InputError, match="ran your own script"):
        sweeper.evaluate(study, data=NEW)
    with pytest.raises(sweeper.InputError, match="ran your own script"):
        sweeper.final(study, "model")
