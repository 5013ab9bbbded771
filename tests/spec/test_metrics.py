"""The `metrics` section."""

from pathlib import Path

import pytest

from sweeper.errors import InputError
from sweeper.spec import load_spec
from sweeper.spec.loading import as_written
from tests.support.commands import cli

BASE = "model: {name: org/model}\ndata: {train: rows.jsonl}\n"


def load(text, *overrides):
    Path("own").mkdir(exist_ok=True)
    Path("own/rows.jsonl").touch()
    Path("own/spec.yaml").write_text(BASE + text)
    return load_spec("own/spec.yaml", overrides)


@pytest.mark.parametrize("text", ["metrics: {chrf: {}}", "metrics:\n  chrf:\n  eval_loss:", "metrics: [chrf]"])
def test_a_built_in_needs_only_its_name_and_set_adds_and_removes(text):
    assert {name: measure.kind for name, measure in load(text).measures_of("answers").items()} == {"chrf": "chrf"}
    assert list(load(text, "metrics.bleu={}", "metrics.chrf=null").measures_of("answers")) == ["bleu"]


def test_the_objective_has_its_metrics_direction_and_paths_start_from_where_they_are_written():
    text = "metrics: {mine: {scorer: 'a.py:f', direction: minimize}, kept: {kind: loss, data: rows.jsonl}, "
    text += "f: {kind: chrf}}"
    directions = [load(text, f"sweep.metric={name}").sweep.direction for name in ("mine", "kept", "f", "json_valid")]
    assert directions == ["minimize", "minimize", "maximize", "maximize"]
    spec = load(text, "metrics.new.scorer=b.py:g")
    assert spec.metrics["kept"].data == str(Path("own/rows.jsonl").absolute())
    assert [spec.metrics[name].scorer for name in ("mine", "new")] == ["a.py:f", f"{Path.cwd()}/b.py:g"]
    assert load_spec(as_written(spec)) == spec
    assert list(load("sweep: {metric: rougeL}").measures_of("answers")) == ["rouge1", "rouge2", "rougeL", "exact_match"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("metrics: {chrff: {}}", "not a built-in metric. Did you mean chrf"),
        ("metrics: {a: {kind: blue}}", "Did you mean bleu"),
        ("metrics: {a: {kind: chrf, extrct: x}}", "unknown setting metrics.a.extrct. Did you mean extract"),
        ("metrics: {exact_match: {extract: '('}}", "not a regular expression"),
        ("metrics: {a: {scorer: checks.py}}", "must be file.py:function"),
        ("metrics: {a: {scorer: 'a.py:f', kind: chrf}}", "has kind, which has no effect on a scorer"),
        ("metrics: {chrf: {data: rows.jsonl}}", "has data, which has no effect on chrf"),
        ("metrics: {a: {kind: loss}}", "needs data"),
        ("metrics: {a: {kind: loss, data: 0.1}}", "must be a file"),
        ("metrics: {a: {kind: loss, data: gone.txt}}", "metrics.a.data: .*gone.txt does not exist"),
        ("metrics: {progress: {kind: chrf}}", "sweeper reports itself"),
        ("metrics: {a: chrf}", "must be a mapping"),
        ("sweep: {metric: loss}", "Did you mean eval_loss"),
        ("sweep: {metric: error_free}\nmetrics: {error_free: {scorer: 'a.py:f'}}", "Set metrics.error_free.direction"),
        ("sweep: {metric: chrf, direction: minimize}\nmetrics: {chrf: {direction: maximize}}", "Remove one"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, said):
    with pytest.raises(InputError, match=rf"spec.yaml:3: .*{said}"):
        load(text)


def test_check_loads_a_scorer_from_beside_the_spec():
    load("metrics: {a: {scorer: 'checks.py:valid'}}")
    assert "own/checks.py does not exist" in cli("check", "own/spec.yaml", code=2).stderr
    Path("own/checks.py").write_text("def valid(): pass")
    cli("check", "own/spec.yaml")
