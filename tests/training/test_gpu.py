"""The same promises on real GPUs. Needs no network."""

import signal

import pytest
from pytest import approx

import sweeper
from sweeper.launchers.devices import visible_gpus
from tests.support import architectures, reference, tiny
from tests.support.commands import background, events, wait_for, workers, write_spec
from tests.training.test_architectures import TARGETS

pytestmark = pytest.mark.gpu


def spec_on(folder, count=1, resources=(), **sections):
    if len(visible_gpus()) < count:
        pytest.skip(f"needs {count} GPUs")
    devices = {"devices": list(range(count)), "devices_per_trial": "all", **dict(resources)}
    return tiny.spec_for(folder, tiny.write_jsonl("rows.jsonl", tiny.pairs(42)), resources=devices, **sections)


def assert_right(study, **params):
    """Each score is what a bare loop trains, and what the saved weights give."""
    tolerance = 1e-4 if study.spec.model.dtype == "fp32" else 0.03
    assert study.verdict()["gain"] > 0.05
    for trial in study.trials():
        assert trial.eval_loss == approx(reference.reloaded_score(study, trial, "cuda"), abs=tolerance)
        assert trial.eval_loss == approx(
            reference.trained_score(study, trial.params | params, device="cuda"), abs=tolerance
        )


@pytest.mark.parametrize(
    ("kind", "quantization", "dtype"),
    [
        ("mistral", "nf4", "fp32"),
        ("mistral", "nf4", "auto"),
        ("mistral", "nf4", "fp16"),
        ("mistral", "int8", "auto"),
        ("mistral", "none", "auto"),
        ("bloom", "fp4", "fp32"),
        ("gpt2", "nf4", "fp32"),
        ("t5", "nf4", "fp32"),
    ],
)
def test_a_reused_worker_gives_the_scores_of_a_bare_loop(models, kind, quantization, dtype):
    model = {"quantization": quantization, "dtype": dtype}
    assert_right(sweeper.run(spec_on(models(kind), model=model, search={"lora_r": [4, 8]})))


@pytest.mark.parametrize(
    ("strategy", "method", "dtype"),
    [
        *((strategy, "lora", dtype) for strategy in ("fsdp", "zero2", "zero3") for dtype in ("fp32", "bf16")),
        *((strategy, "full", "fp32") for strategy in ("ddp", "fsdp", "zero3")),
        ("ddp", "lora", "fp32"),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_every_strategy_gives_the_score_of_a_bare_loop(models, strategy, method, dtype, count):
    resources = {"strategy": strategy, "micro_batch_size": 2}
    train = {"method": method, "learning_rate": 1e-3 if method == "full" else 5e-3}
    assert_right(sweeper.run(spec_on(models("mistral"), count, resources, train=train, model={"dtype": dtype})))


def test_packing_and_checkpointing_change_no_score(models):
    study = sweeper.run(spec_on(models("mistral"), resources={"packing": True, "activation_checkpointing": True}))
    assert study.best().packing
    assert_right(study)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_signal_checkpoints_and_the_trial_goes_on_to_the_uninterrupted_score(models, dtype):
    train = {"epochs": 30, "learning_rate": 3e-4, "lora_dropout": 0.1}
    spec = write_spec(spec_on(models("mistral"), train=train, model={"dtype": dtype}))
    with background("run", spec) as driver:
        wait_for(lambda: any(event["type"] == "step" for event in events("sweeps/tiny/trials/0")), seconds=300)
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(120) == 128 + signal.SIGTERM
    assert not workers()
    resumed, whole = sweeper.run(spec).best(), sweeper.run(spec, overrides=["study=whole"]).best()
    assert resumed.attempts == 2 and resumed.eval_loss == approx(whole.eval_loss, abs=1e-4)


def test_after_cuda_runs_out_of_memory_a_trial_shrinks_to_the_right_score(tmp_path, monkeypatch):
    # A very wide MLP makes each example's activations cost about 90 MiB. The estimate would avoid the error.
    model = tiny.build_model("mistral", tmp_path / "model", intermediate_size=49_152, num_hidden_layers=1)
    rows = tiny.write_jsonl("long.jsonl", [{"text": f"{index} " + " ".join(tiny.WORDS * 5)} for index in range(30)])
    monkeypatch.setattr("sweeper.session.preflight._largest_shape", lambda *_: None)
    study = sweeper.run(spec_on(model, resources={"max_memory": "600MiB"}, data={"train": rows}))
    trial = study.best()
    assert trial.attempts > 1 and trial.micro_batch_size < 7 and trial.peak_memory_bytes <= 600 * 2**20
    assert_right(study)


def test_generated_text_is_scored_and_a_merged_export_has_the_reported_loss(models):
    import transformers

    sweep = {"metric": "rouge1", "generation": {"max_new_tokens": 5}}
    spec = spec_on(models("mistral"), sweep=sweep, train={"epochs": 4})
    study, done = sweeper.run(spec), sweeper.export(spec, "out", merge=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert study.best().value > 0
    assert done["merged_eval_loss"] == approx(reference.score(merged, reference.examples_of(study, "eval")), abs=1e-4)


@pytest.mark.parametrize("kind", architectures.CONFIGS)
def test_an_architecture_trains_in_the_cards_own_precision(kind):
    study = sweeper.run(spec_on(architectures.build(kind, "model"), model={"dtype": "auto"}))
    assert_right(study, target_modules=TARGETS.get(kind, "all-linear"))


@pytest.mark.parametrize("quantization", ["nf4", "none"])
def test_a_model_that_is_split_by_layers_gives_the_score_of_a_bare_loop(models, quantization):
    resources, search = {"strategy": "layers", "packing": True}, {"lora_r": [4, 8]}
    study = sweeper.run(spec_on(models("mistral"), 2, resources, model={"quantization": quantization}, search=search))
    assert study.best().world_size == 1
    assert_right(study)


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_offloading_everything_changes_no_score(models, strategy):
    resources = {"strategy": strategy, "offload": "all"}
    assert_right(sweeper.run(spec_on(models("mistral"), 2, resources, model={"quantization": "none"})))


def test_a_loss_in_chunks_gives_the_score_of_a_bare_loop_in_a_fraction_of_the_logits_memory(tmp_path):
    model = tiny.build_model("mistral", tmp_path / "model", vocab_size=262_144, tie_word_embeddings=True)
    rows = tiny.write_jsonl("long.jsonl", [{"text": f"{index} " + " ".join(tiny.WORDS * 50)} for index in range(30)])
    study = sweeper.run(spec_on(model, resources={"micro_batch_size": 7}, data={"train": rows}))
    assert study.best().peak_memory_bytes < 3 * 2**30  # seven examples' logits take 6.5 GiB
    assert_right(study)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", ["qwen3", "olmo3"])
def test_compiled_layers_pass_their_proof_and_give_the_scores_of_a_bare_loop(monkeypatch, kind, dtype):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    sections = {"model": {"dtype": dtype}, "search": {"lora_r": [4, 8]}}
    study = sweeper.run(spec_on(architectures.build(kind, "model"), resources={"compile": True}, **sections))
    assert all(trial.compiled for trial in study.trials())
    assert ("Variable-length attention" in study.logs(0)) == (dtype == "fp32")  # it is named only if it is not used
    assert_right(study)


def test_trials_that_share_a_card_give_the_scores_of_a_bare_loop(models):
    search = {"lora_r": [2, 4, 8, 16]}
    study = sweeper.run(spec_on(models("mistral"), resources={"trials_per_device": 3}, search=search))
    assert max(trial.spans[0].most_neighbours for trial in study.snapshot().trials) == 2
    assert_right(study)


def test_paged_optimisers_train_one_after_another(models):
    study = sweeper.run(spec_on(models("mistral"), train={"optimizer": "paged_adamw_32bit"}, search={"lora_r": [4, 8]}))
    assert_right(study)
