"""Multi-label classifiers and regressions, from a file to `transformers.pipeline`, and where a classifier fails."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import sweeper
from tests.api.test_export import run_card
from tests.support import objectives, tiny
from tests.support.commands import cli, cli_json, write_spec
from tests.support.search import park_at_every_evaluation
from tests.training.test_objectives import assert_has_its_scores

pytestmark = pytest.mark.objectives
TRAIN = {"epochs": 4, "learning_rate": 3e-3}


def pipeline_of(folder):
    import transformers

    return transformers.pipeline("text-classification", folder, top_k=None, truncation=True)


def numbers_from(folder, rows):
    return [answer[0]["score"] for answer in pipeline_of(folder)([row["text"] for row in rows])]


def test_a_multilabel_export_has_its_scores_in_pipeline_and_in_eval_and_best_has_each_class(models):
    held = tiny.tagged(100)[70:]
    data = {"eval": tiny.write_jsonl("held.jsonl", held)}
    sections = {"data": data, "train": TRAIN | {"epochs": 6}, "sweep": {"metric": "macro_f1"}}
    study = sweeper.run(write_spec(objectives.spec_for(models("bert"), "multilabel", tiny.tagged(70), **sections)))
    cli("export", "tiny", "model")
    answers = pipeline_of("model")([row["text"] for row in held])
    by_name = [{entry["label"]: entry["score"] for entry in answer} for answer in answers]
    probabilities = np.array([[scores[name] for name in objectives.LABELS] for scores in by_name])
    labels = np.array([[name in row["labels"] for name in objectives.LABELS] for row in held])
    expected = objectives.multilabel_scores(labels, probabilities)
    assert objectives.stored_scores(study.best()) == approx(expected, abs=1e-4)
    assert all(entry["score"] > 0.5 for entry in run_card("model")["printed"][0])

    best = cli_json("best", "tiny")
    said = probabilities > 0.5
    assert [entry["count"] for entry in best["classes"]] == labels.sum(0).tolist()
    assert [entry["recall"] for entry in best["classes"]] == approx((labels & said).sum(0) / labels.sum(0))
    assert best["gain_interval"][0] < best["gain"] < best["gain_interval"][1]
    (result,) = cli_json("eval", "model", "--data", "held.jsonl")["results"]
    assert result["metrics"] == approx(expected, abs=1e-4) and None not in result["intervals"].values()


@pytest.mark.parametrize(("kind", "method", "offset"), [("roberta", "lora", 90_000), ("gpt2", "full", 0)])
def test_a_regression_learns_thousands_as_it_learns_ones_and_is_exported_in_their_unit(models, kind, method, offset):
    def tuned(name, **units):
        rows = tiny.graded(90, **units)
        sections = {"data": {"eval": tiny.write_jsonl("held.jsonl", rows[66:])}, "sweep": {"metric": "spearman"}}
        train = TRAIN | {"method": method}
        spec = objectives.spec_for(models(kind), "regression", rows[:66], study=name, train=train, **sections)
        return sweeper.run(spec), rows[66:]

    ones, _ = tuned("ones")
    study, held = tuned("thousands", unit=4000, offset=offset)
    labels = [row["label"] for row in held]
    assert study.best().metrics["rmse"] == approx(4000 * ones.best().metrics["rmse"], rel=1e-3)
    assert study.best().metrics["rmse"] < 0.8 * np.std(labels)
    assert_has_its_scores(study, study.best())
    assert (study.status()["baseline"]["mae"] == approx(np.mean(labels))) == (kind == "gpt2")  # which answers 0

    cli("export", "thousands", "model")
    expected = objectives.regression_scores(labels, numbers_from("model", held))
    assert objectives.stored_scores(study.best()) == approx(expected, rel=1e-3)
    assert run_card("model")["printed"][0][0]["label"] == "score"
    scored = cli_json("eval", "model", "thousands", "--data", "held.jsonl")
    assert [result["metrics"] for result in scored["results"]] == [approx(expected, rel=1e-3)] * 2
    assert scored["untuned"] == approx(study.status()["baseline"], rel=1e-3)
    low, high = study.verdict()["gain_interval"]
    assert low < study.verdict()["gain"] < high


def test_a_regression_of_years_keeps_its_scores_in_16_bits_when_parked_tested_exported_and_trained_on(
    models, monkeypatch
):
    rows = tiny.graded(100, unit=4, offset=2001)  # in 16 bits, there is no number between 2000 and 2008
    test = rows[80:]
    data = {"test": tiny.write_jsonl("test.jsonl", test)}
    sections = {"model": {"dtype": "bf16", "quantization": "none"}, "data": data, "train": TRAIN}
    sections |= {"search": {"lora_r": [4, 8]}, "sweep": {"evaluate_at": [0.5]}}
    spec = objectives.spec_for(models("distilbert"), "regression", rows[:80], **sections)
    straight = sweeper.run(spec | {"study": "straight", "data": spec["data"] | {"test": None}})
    park_at_every_evaluation(monkeypatch)
    study = sweeper.run(write_spec(spec), overrides={"sweep.pruner": "auto"})
    expected = {trial.params["lora_r"]: trial.history for trial in straight.trials()}
    assert [trial.attempts for trial in study.trials()] == [2, 2]
    assert [trial.history for trial in study.trials()] == [expected[trial.params["lora_r"]] for trial in study.trials()]

    on_test = study.verdict()["test"]["metrics"]["mae"]
    assert cli_json("export", "tiny", "model")["merged_dtype"] == "fp32"
    errors = np.abs(np.array(numbers_from("model", test)) - [row["label"] for row in test])
    assert on_test == approx(errors.mean(), abs=0.05) and on_test < np.std([row["label"] for row in test]) / 2
    for name, model in (
        ("whole", {"name": str(Path("model").absolute())}),
        ("chain", {"adapter": study.best().weights}),
    ):
        changes = {"study": name, "model": spec["model"] | model, "search": {}, "train": {"objective": "regression"}}
        again = sweeper.run(spec | changes, overrides=["train.max_steps=1", "data.test=null"])
        assert again.status()["baseline"]["mae"] == approx(study.best().metrics["mae"], abs=0.05)


@pytest.mark.parametrize("objective", ["multilabel", "regression"])
def test_a_final_model_trains_on_every_row_with_its_own_label(models, objective):
    from sweeper.api.data import prepare_data
    from sweeper.data import all_rows
    from sweeper.data.prepared import Prepared

    rows = objectives.rows_for(objective, 30)
    data = {"eval": tiny.write_jsonl("held.jsonl", rows[20:])}
    stored = prepare_data(objectives.spec_for(models("bert"), objective, rows[:20], data=data))
    all_rows.write(stored, stored, Prepared(Path("final")))
    labels = [example["labels"] for example in Prepared(Path("final")).split("train").labelled(False)]
    assert labels == (
        objectives.library_labels(objective, rows) if "multi" in objective else [r["label"] for r in rows]
    )


def test_best_names_the_label_that_is_never_predicted_and_each_classs_scores(models):
    rows = tiny.labelled(90)
    held = [row | {"label": "rare"} if number < 4 else row for number, row in enumerate(rows[60:])]
    trained = [*rows[:60], rows[0] | {"text": "one fox", "label": "rare"}]
    sections = {"data": {"eval": tiny.write_jsonl("held.jsonl", held)}, "train": TRAIN}
    study = sweeper.run(write_spec(objectives.spec_for(models("bert"), "classification", trained, **sections)))
    pairs = Counter((row["reference"], row["outputs"]["0"]) for row in study.samples())
    best = cli_json("best", "tiny")
    for entry in best["classes"]:
        name = entry["label"]
        count = sum(number for (label, _), number in pairs.items() if label == name)
        said = sum(number for (_, prediction), number in pairs.items() if prediction == name)
        assert (entry["count"], entry["recall"]) == (count, pairs[name, name] / count)
        assert entry["precision"] == (pairs[name, name] / said if said else 0)
    assert best["never_predicted"] == ["rare"] and len(best["classes"]) == 4
    mistakes = {pair: count for pair, count in pairs.items() if pair[0] != pair[1]}
    assert {(entry["label"], entry["prediction"]): entry["count"] for entry in best["confusions"]} == mistakes
    commonest = best["confusions"][0]
    assert commonest["count"] == max(mistakes.values())
    text = cli("best", "tiny").stdout
    assert (
        "never predicts 1 of the 4 labels: 'rare'" in text
        and "{label} as {prediction}: {count}".format(**commonest) in text
    )
    assert text.split("predicted\n")[1].split()[:6] == ["rare", "0.000", "0.000", "0.000", "4", "never"]
