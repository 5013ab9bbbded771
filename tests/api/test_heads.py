"""Classifiers and reward models, from a file to `transformers.pipeline`."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from safetensors.torch import load_file

import sweeper
from tests.api.test_export import run_card
from tests.results.test_report import MARKUP, opened
from tests.support import objectives, tiny
from tests.support.commands import cli, cli_json, write_spec
from tests.training.test_objectives import assert_has_its_scores

pytestmark = pytest.mark.objectives
TRAIN = {"epochs": 2, "learning_rate": 3e-3}


def exported_pipeline(study):
    import transformers

    done = cli_json("export", study.name, "model")
    assert done["merged_eval_loss"] is None or done["merged_eval_loss"] == approx(done["eval_loss"], abs=1e-4)
    return transformers.pipeline("text-classification", "model")


@pytest.mark.parametrize(
    ("kind", "quantization", "method"), [("bert", "nf4", "lora"), ("roberta", "none", "full"), ("gpt2", "nf4", "lora")]
)
def test_an_exported_classifier_has_its_labels_and_its_accuracy_in_pipeline(models, kind, quantization, method):
    rows = [row | {"text_pair": "red " * (60 if n == 3 else n % 4 + 1)} for n, row in enumerate(tiny.labelled(60))]
    sections = {"model": {"quantization": quantization}, "train": TRAIN | {"method": method}}
    study = sweeper.run(objectives.spec_for(models(kind), "classification", rows, **sections))
    assert_has_its_scores(study, study.best())
    scorer = exported_pipeline(study)
    shown = study.samples()
    by_text = {row["text"]: row for row in rows}
    asked = [by_text[row["prompt"].split("\n")[0]] for row in shown]
    given = [{"text": row["text"], "text_pair": row["text_pair"]} for row in asked]
    said = [answer["label"] for answer in scorer(given, batch_size=4, truncation=True)]
    assert (
        said == [row["outputs"]["0"] for row in shown]
        and list(scorer.model.config.id2label.values()) == objectives.LABELS
    )
    assert study.best().metrics["accuracy"] == approx(sum(map(str.__eq__, said, (row["label"] for row in asked))) / 18)
    assert run_card("model")["printed"][0][0]["label"] in objectives.LABELS


def test_a_reused_worker_starts_each_trial_from_the_seeded_head_and_the_report_has_the_confusion_matrix(models):
    rows = [row | {"label": row["label"].replace("cat", MARKUP)} for row in tiny.labelled(90)]
    sections = {"search": {"max_grad_norm": [1e8, 1e9]}, "sweep": {"metric": "macro_f1"}, "train": TRAIN}
    spec = write_spec(objectives.spec_for(models("distilbert"), "classification", rows, **sections))
    study = sweeper.run(spec)
    first, second = study.trials()
    assert first.history == second.history and first.perplexity is None
    assert_has_its_scores(study, first)
    saved = load_file(Path(first.weights, "adapter_model.safetensors"))
    assert {name.split(".")[2] for name in saved if "lora_" not in name} == {"pre_classifier", "classifier"}
    assert cli_json("plan", spec)["extremes"][0]["trainable_parameters"] == sum(
        tensor.numel() for tensor in saved.values()
    )
    verdict = study.verdict()
    assert verdict["tied"] == [1] and verdict["gain_interval"][0] < verdict["gain"] < verdict["gain_interval"][1]
    shown = study.samples()
    labels = [MARKUP, "fox", "owl"]
    assert all(row["scores"]["0"]["accuracy"] == (row["outputs"]["0"] == row["reference"]) for row in shown)
    counts = Counter((row["reference"], row["outputs"]["0"]) for row in shown)
    with opened("tiny") as page:
        assert page.locator("#confusion tbody th").all_text_contents() == labels and page.locator("img").count() == 0
        cells = [int(text or 0) for text in page.locator("#confusion td").all_text_contents()]
        assert cells == [counts[label, said] for label in labels for said in labels]
        rows = [row.locator("td").all_text_contents() for row in page.locator("#classes tbody tr").all()]
        assert {row[0]: (row[2], row[4]) for row in rows} == {
            label: (f"{counts[label, label] / 9:.3f}", "9") for label in labels
        }


@pytest.mark.parametrize(
    ("kind", "row_format"), [("only one special token", "auto"), ("mistral", "chat"), ("bert", "auto")]
)
def test_an_exported_reward_model_scores_at_the_last_token_also_when_pad_is_eos(models, kind, row_format):
    if " " in kind:
        config = Path(base := tiny.build_model("gpt2", Path("base").absolute()), "tokenizer_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"bos_token": "</s>"}))
    sections = {"data": {"format": row_format}, "train": TRAIN}
    study = sweeper.run(objectives.spec_for(base if " " in kind else models(kind), "reward", **sections))
    assert study.verdict()["gain"] > 0 and "no answers" in cli("samples", "tiny", code=2).stderr
    scorer = exported_pipeline(study)
    rows = tiny.preferences(42)
    margins = []
    code = Path("model/README.md").read_text().split("answer = ")[1].split("```")[0].split("\n", 1)[1]
    record = study.record()
    for number in np.load(record.folder.data / record.plain_variant.data / "eval.rows.npy"):
        printed = []
        for side in ("chosen", "rejected"):
            exec(
                code,
                {
                    "scorer": scorer,
                    "question": rows[number]["prompt"],
                    "answer": rows[number][side],
                    "print": printed.append,
                },
            )
        margins.append(printed[0] - printed[1])
    assert study.best().eval_loss == approx(sum(math.log1p(math.exp(-margin)) for margin in margins) / 13, abs=1e-4)
    assert (scorer.model.config.pad_token_id is None) == (" " in kind) and run_card("model")["printed"]
    if kind != "bert":
        assert_has_its_scores(study, study.best())
