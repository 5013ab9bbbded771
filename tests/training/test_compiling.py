"""Compiled layers give the plain scores, are compiled once for all trials, and are dropped when they are wrong."""

import re
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from sweeper.protocol.messages import Request
from tests.support import architectures, in_ranks, objectives, reference, tiny
from tests.support.commands import cli, cli_json, request_of, write_spec

POINTS = [
    {"lora_r": 4, "batch_size": 8, "learning_rate": 5e-3},
    {"lora_r": 16, "batch_size": 6, "learning_rate": 2e-3},
]
compiles = pytest.mark.integration


@pytest.fixture
def compiler(monkeypatch, tmp_path_factory):
    """Turns torch's compiler on, and has it log each frame that it traces. The tests share its cache."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    in_ranks.install(monkeypatch, "compiler_log")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "compiled"))


def spec_for(model, points=POINTS, rows=None, compile=True, **sections):
    search = {name: [point[name] for point in points] for name in points[0]}
    sweep = {"start_from": points, "trials": len(points), "evaluate_at": [1], "generation": {"samples": 0}}
    sections["resources"] = {"compile": compile} | sections.get("resources", {})
    data = tiny.write_jsonl("rows.jsonl", rows or tiny.pairs(42))
    return tiny.spec_for(model, data, search=search, sweep=sweep, **sections)


def compilations(study):
    """By torch's own log, for each trial."""
    logs = (study.logs(trial.number) for trial in study.trials())
    return [len(re.findall("torchdynamo start tracing _run_layer", log)) for log in logs]


def assert_plain_scores(study):
    for trial in study.trials():
        assert trial.eval_loss == approx(reference.trained_score(study, trial.params), abs=1e-4)


@compiles
@pytest.mark.long
def test_one_compilation_serves_every_layer_rank_batch_size_and_learning_rate(models, compiler):
    points = [*POINTS, {"lora_r": 3, "batch_size": 7, "learning_rate": 1e-2}]  # its last step has one example
    spec = write_spec(spec_for(models("llama"), points))
    assert "without compiled" not in cli("run", spec).output
    study = sweeper.open_study("tiny")
    assert [trial["compiled"] for trial in cli_json("trials", spec)] == [True] * 3
    assert compilations(study) == [1, 0, 0]
    assert_plain_scores(study)


@compiles
@pytest.mark.long
def test_qwen_is_compiled_on_two_ranks_with_checkpointing_and_weights_that_stay_in_4_bits(compiler):
    resources = tiny.on_ranks(2, activation_checkpointing=True, max_memory="8GiB")
    study = sweeper.run(spec_for(architectures.build("qwen3", "model"), resources=resources))
    assert [trial.compiled for trial in study.trials()] == [True, True] and compilations(study) == [1, 0]
    assert_plain_scores(study)


@compiles
@pytest.mark.long
def test_auto_compiles_a_long_study_of_gemma_with_variable_length_attention(compiler, monkeypatch):
    in_ranks.install(monkeypatch, "cpu_flash", "short_is_long")
    study = sweeper.run(spec_for(architectures.build("gemma3", "model"), compile="auto"))
    assert [trial.compiled for trial in study.trials()] == [True, True]
    assert compilations(study) == [2, 0]  # for its layers with a window, and those without
    assert "Variable-length attention" not in study.logs(0)
    for trial in study.trials():
        params = trial.params | {"target_modules": r".*language_model.*_proj"}
        assert trial.eval_loss == approx(reference.trained_score(study, params), abs=1e-4)


@compiles
@pytest.mark.long
def test_an_encoder_is_compiled_with_the_dropout_of_the_plain_layers(models, compiler):
    train = {"objective": "classification", "lora_dropout": 0.1}
    spec = spec_for(models("bert"), rows=objectives.rows_for("classification"), train=train)
    study = sweeper.run(spec)
    plain = sweeper.run(spec, overrides=["study=plain", "resources.compile=false"])
    assert [trial.compiled for trial in study.trials() + plain.trials()] == [True, True, False, False]
    assert compilations(study) == [1, 0] and compilations(plain) == [0, 0]
    assert [trial.eval_loss for trial in study.trials()] == approx([t.eval_loss for t in plain.trials()], abs=1e-4)


def assert_goes_on_uncompiled(spec, reason, attempts=(1, 1)):
    output = cli("run", write_spec(spec)).output
    assert output.count("without compiled layers") == 1 and reason in output
    study = sweeper.open_study("tiny")
    assert [(trial.state, trial.attempts, trial.compiled) for trial in study.trials()] == [
        ("complete", count, False) for count in attempts
    ]
    assert_plain_scores(study)
    return study


@compiles
@pytest.mark.long
def test_a_wrong_kernel_is_caught_and_the_trials_end_with_the_right_scores(models, compiler, monkeypatch):
    in_ranks.install(monkeypatch, "wrong_kernel")
    monkeypatch.setenv("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
    study = assert_goes_on_uncompiled(spec_for(models("llama")), "differ from those of the plain layers")
    assert compilations(study) == [1, 0]


@compiles
@pytest.mark.cold  # torch reads CXX as it is imported
def test_without_a_compiler_the_trials_go_on_and_the_cache_is_the_studys(models, compiler, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    assert_goes_on_uncompiled(spec_for(models("llama")), "compiler")
    assert Path("sweeps/tiny/compiled").is_dir()
    cli("delete", "tiny", "--yes")
    assert not Path("sweeps/tiny").exists()


@compiles
def test_a_crash_with_compiled_layers_costs_one_attempt_and_no_trial(models, monkeypatch):
    in_ranks.install(monkeypatch, "crashing_kernel")
    assert_goes_on_uncompiled(spec_for(models("llama")), "crashed with them", attempts=(2, 1))


def test_a_compiler_that_is_turned_off_is_not_taken_for_one_that_works(models):
    assert_goes_on_uncompiled(spec_for(models("llama")), "turned off")
    assert [request_of(f"sweeps/tiny/trials/{number}")["trials_ahead"] for number in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("device", "ahead", "repays"),
    [
        ("cuda", {}, False),
        ("cuda", {"trials_ahead": 4}, True),
        ("cuda", {"trials_ahead": 4, "most_seconds": 200}, False),
        ("cpu", {"trials_ahead": 4}, False),
    ],
)
def test_auto_counts_the_trials_ahead_and_the_time_that_the_budget_leaves(device, ahead, repays):
    from sweeper.training.compiling import worth

    request = Request(0, {}, device=device, **ahead)
    assert worth.repays(request, step_seconds=0.1, steps=1000, steps_done=10) == repays


@pytest.mark.parametrize("fault", [None, "no gradient through one adapter", "not a number"])
def test_the_proof_sees_a_fault_in_the_backward_pass_of_fresh_adapters_and_changes_nothing(fault):
    import peft
    import torch

    from sweeper.training.compiling import proof
    from sweeper.training.modeling.adapters import trainable

    model = peft.get_peft_model(tiny.in_memory("llama"), peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))
    ids = torch.arange(3, 30)[None]
    before = [weight.clone() for weight in model.parameters()], torch.get_rng_state()
    down = model.get_submodule("base_model.model.model.layers.1.mlp.up_proj.lora_A.default").weight
    with proof.adapters_stirred(model.train()):
        expected = proof.results_of(lambda: model(ids, labels=ids).loss, trainable(model))
        if fault:
            down.register_hook(lambda gradient: gradient * (torch.nan if fault == "not a number" else 0))
        found = proof.results_of(lambda: model(ids, labels=ids).loss, trainable(model))
    assert (found.gradient_error(expected) <= proof.TOLERANCES["bf16"].layer_gradients) == (fault is None)
    torch.testing.assert_close((list(model.parameters()), torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
