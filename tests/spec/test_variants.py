"""Searching any setting, `one_of`, several objectives and limits, as a spec writes them."""

from pathlib import Path

import jsonschema
import pytest

from sweeper import InputError
from sweeper.spec import load_spec
from sweeper.spec.limits import breach
from sweeper.spec.loading import as_written
from sweeper.spec.loading.document import from_file
from sweeper.spec.reference import json_schema

HEAD = "data: {train: rows.jsonl}\n"
RECIPES = f"""{HEAD}search:
  batch_size: [8, 16]
  lora_r: [4, 8]
  data.max_length: [64, 128]
  recipe:
    one_of:
      small-full: {{model.name: a/small, method: full}}
      big-qlora: {{model.name: a/big, lora_r: 32, learning_rate: {{low: 1e-4, high: 2e-3, log: true}}}}
sweep:
  metric: [bits_per_byte, chrf]
  limits: {{chrf: {{min: -5%}}, eval_loss: {{max: +0.1}}}}
"""


def loaded(text, *overrides):
    Path("rows.jsonl").touch()
    Path("spec.yaml").write_text(text)
    return load_spec("spec.yaml", overrides)


def test_each_variant_is_a_whole_spec_with_its_own_defaults_and_full_tuning_draws_no_rank():
    spec = loaded(RECIPES)
    labels = [f"data.max_length={size} recipe={name}" for name in ("small-full", "big-qlora") for size in (64, 128)]
    assert [variant.label for variant in spec.variants] == labels
    full = spec.variants[1].spec
    qlora = spec.variants[2].spec
    assert (full.model.name, full.model.quantization, full.train.learning_rate) == ("a/small", "none", 3e-5)
    assert (list(full.search), full.data.max_length) == (["batch_size"], 128)
    assert (qlora.model.name, qlora.model.quantization, qlora.search["lora_r"]) == ("a/big", "nf4", [32])
    assert [(objective.metric, objective.direction) for objective in spec.objectives] == [
        ("bits_per_byte", "minimize"),
        ("chrf", "maximize"),
    ]
    assert load_spec(as_written(spec)) == spec
    jsonschema.validate(from_file(Path("spec.yaml")).values, json_schema())


def test_a_plain_study_has_one_variant_with_the_studys_own_settings():
    spec = loaded(f"{HEAD}model: {{name: a/b}}\nsearch: {{lora_r: [4, 8]}}\nsweep: {{start_from: [{{lora_r: 8}}]}}")
    (variant,) = spec.variants
    assert variant.spec == spec and spec.variant(spec.variant_key({"lora_r": 4})) is variant


def test_variants_are_built_once_and_anew_for_changed_settings():
    spec = loaded(RECIPES)
    assert spec.variants is spec.variants and spec.variants[0].spec is spec.variants[0].spec
    assert spec.with_settings({"seed": 7}).variants[0].spec.seed == 7
    narrowed = spec.with_settings({"search": {"batch_size": [8]}})
    assert narrowed.is_plain and len(narrowed.variants) == 1 and narrowed.space == {"batch_size": [8]}


def test_set_reaches_dotted_names_and_variants_and_paths_start_where_they_were_written():
    Path("sub").mkdir()
    Path("sub/a.jsonl").touch()
    Path("b.jsonl").touch()
    Path("sub/s.yaml").write_text("model: {name: a/b}\nsearch: {data.train: [a.jsonl], train.epochs: [1, 2]}")
    spec = load_spec("sub/s.yaml", ["search.model.quantization=[nf4, none]"])
    assert spec.search == {
        "data.train": [str(Path("sub/a.jsonl").absolute())],
        "epochs": [1, 2],
        "model.quantization": ["nf4", "none"],
    }
    assert spec.sweep.metric == "eval_loss"
    assert load_spec("sub/s.yaml", ["search.data.train=[b.jsonl]"]).data.train == str(Path("b.jsonl").absolute())
    spec = loaded(RECIPES, "search.recipe.one_of.big-qlora=null", "search.recipe.one_of.new={model.name: a/new}")
    assert list(spec.search["recipe"].one_of) == ["small-full", "new"]
    assert loaded(f"{HEAD}search: {{model.name: [a/b, a/c]}}").sweep.metric == "bits_per_byte"


def test_a_learning_rate_that_is_written_holds_for_every_method():
    spec = loaded(f"{HEAD}model: {{name: a/b}}\ntrain: {{learning_rate: 3e-4}}\nsearch: {{method: [lora, full]}}")
    assert [variant.space["learning_rate"] for variant in load_spec(as_written(spec)).variants] == [[3e-4]] * 2


@pytest.mark.parametrize(
    ("search", "words"),
    [
        (
            "{model.quantization: [nf4, none], method: [lora, full]}",
            r"(?s)spec.yaml:3: nf4 weights .*variant model.quantization=nf4 method=full",
        ),
        ("{r: {one_of: {a: {method: full, lora_r: 8}}}}", "lora_r has no effect with method: full"),
        ("{model.quantisation: [nf4]}", "Did you mean model.quantization"),
        ("{quantization: [nf4]}", "Did you mean model.quantization"),
        ("{model.dtype: [bf16, fp8]}", 'model.dtype cannot be "fp8"'),
        ("{data.eval: [0.1, 0.2]}", "all trials answer the same examples"),
        ("{data.max_length: {low: 8, high: 16}}", "takes a list of choices"),
        ("{data.train: [rows.jsonl, gone.jsonl]}", "gone.jsonl does not exist"),
        ("{r: {one_of: {a: {lora_r: 4}}}, s: {one_of: {b: {lora_r: 8}}}}", "also set by search.r"),
        ("{r: {one_of: {a: {batch_size: 0}}}}", "batch_size"),
        ("{r: {one_of: {}}}", "one_of"),
        (f"{{data.max_length: {list(range(2, 99))}}}", "over 64 variants"),
    ],
)
def test_every_combination_is_checked(search, words):
    with pytest.raises(InputError, match=words):
        loaded(f"{HEAD}model: {{name: a/b}}\nsearch: {search}")


def test_a_point_must_lie_in_one_variant_and_each_variant_needs_a_model():
    with pytest.raises(InputError, match="no variant of the search has recipe=small-full lora_r=32"):
        loaded(RECIPES, "sweep.start_from=[{recipe: small-full, lora_r: 32}]")
    with pytest.raises(InputError, match=r"has no model\.name"):
        loaded(RECIPES, "search.recipe.one_of.new={lora_r: 2}")


def test_a_limit_is_a_number_or_a_change_from_the_untuned_model():
    limits = loaded(RECIPES).sweep.limits
    untuned = {"chrf": 40.0, "eval_loss": 2.0}
    assert breach(limits, {"chrf": 38.0, "eval_loss": 2.1}, untuned) is None
    assert "below the limit of 38.0000 (-5% from the untuned 40.0000)" in breach(
        limits, {"chrf": 37.9, "eval_loss": 2}, untuned
    )
    assert "above the limit of 2.1000" in breach(limits, {"chrf": 50, "eval_loss": 2.11}, untuned)
    assert "has no chrf" in breach(limits, {"eval_loss": 1}, untuned)
    with pytest.raises(InputError, match="with its sign"):
        loaded(RECIPES, "sweep.limits.chrf.min=5%")
    with pytest.raises(InputError, match="Did you mean chrf"):
        loaded(RECIPES, "sweep.limits.chfr.min=5")
