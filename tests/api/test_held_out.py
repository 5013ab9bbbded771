"""The winner and the untuned model are scored on rows that chose nothing, and every view leads with that."""

from pathlib import Path

import pytest
from pytest import approx

import sweeper
from sweeper.errors import RunError
from tests.support import reference, tiny
from tests.support.commands import cli, cli_json, write_spec

pytestmark = pytest.mark.integration


def test_a_run_ends_with_the_winners_score_on_the_test_set(models, monkeypatch):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(1000))
    sections = {
        "model": {"quantization": "none"},
        "data": {"eval": "auto", "max_train_examples": 70},
        "search": {"learning_rate": [1e-4, 5e-3]},
        "metrics": {"token_f1": {}},
    }
    spec = write_spec(tiny.spec_for(models("mistral"), rows, **sections))

    def fails(*arguments):
        raise RunError("no memory")

    with monkeypatch.context() as patch:
        patch.setattr("sweeper.session.held_out.run_tool", fails)
        said = cli("run", spec).stdout
    assert "could not be scored on the test set: no memory" in said and "It has no score on a test set" in said
    assert cli_json("best", spec)["test"] is None

    assert "Scoring trial" in cli("run", spec).stdout
    study = sweeper.open_study(spec)
    best = cli_json("best", spec)
    test = best["test"]
    examples = reference.examples_of(sweeper.open_study(spec), "test")
    tuned = reference.score(reference.reload(study, study.best()), examples)
    untuned = reference.score(reference.load_base(study.spec), examples)
    assert test.keys() == {"examples", "metrics", "baseline", "gain_interval"}
    assert test["examples"] == len(examples) == 50 and "token_f1" in test["metrics"]
    assert (test["metrics"]["eval_loss"], test["baseline"]["eval_loss"]) == approx((tuned, untuned), abs=1e-4)
    assert 0 < test["gain_interval"][0] < untuned - tuned < test["gain_interval"][1]
    assert "Scoring trial" not in cli("run", spec).stdout

    study.report("report.html")
    cli("export", spec, "out")
    for text in (cli("best", spec).stdout, Path("report.html").read_text(), Path("out/README.md").read_text()):
        assert text.index(f"{tuned:.4f}") < text.index(f"{best['eval_loss']:.4f}")
        assert "by which nothing was chosen" in text and "used for choosing" in text

    # A test file may take its place. Rows that were trained on are no part of it.
    first = tiny.build_tokenizer("mistral").decode(reference.examples_of(study, "train")[0]["input_ids"])
    trained = next(row for row in tiny.pairs(1000) if first.startswith(f"<s>{row['prompt']}"))
    later = tiny.write_jsonl("later.jsonl", [*tiny.pairs(12, seed=1), trained])
    cli("run", spec, "--set", f"data.test={later}")
    assert cli_json("best", spec)["test"]["examples"] == 12
