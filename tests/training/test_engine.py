"""The engine that steps, saves and loads, beside transformers' Trainer where that does the same."""

import copy
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest

from sweeper.spec.loading import load_spec
from sweeper.spec.settings import Train
from sweeper.spec.trial import TrialSettings
from tests.support import architectures, tiny

STEPS = 4


def choices_of(setting):
    return typing.get_args(Train.model_fields[setting].annotation)


@pytest.fixture
def engine_for(models):
    """Returns a function that puts a model into an engine for full tuning, as a lone rank's."""
    import torch
    from accelerate.state import AcceleratorState

    from sweeper.training.strategies.unsharded import UnshardedEngine

    def engine_for(model, dtype="fp32", **train):
        sections = {"model": {"quantization": "none"}, "train": {"method": "full", **train}}
        spec = load_spec(tiny.spec_for(models("mistral"), __file__, **sections)).with_settings({"model.dtype": dtype})
        ranks = SimpleNamespace(device=torch.device("cpu"), size=1, is_first=True)
        return UnshardedEngine(model, TrialSettings.of(spec, {}), STEPS, ranks)

    AcceleratorState._reset_state(reset_partial_state=True)
    yield engine_for
    AcceleratorState._reset_state(reset_partial_state=True)


def example(step):
    import torch

    ids = torch.randint(3, 100, (12,), generator=torch.Generator().manual_seed(step))
    return {"input_ids": ids, "labels": ids}


def take_step(engine, step, factor=1.0):
    batch = {name: values[None] for name, values in example(step).items()}
    engine.wrapped.train()
    with engine.accumulating(is_last=True):
        engine.backward(engine.wrapped(**batch).loss * factor)
    return engine.step()


def largest_difference(model, other):
    pairs = zip(model.state_dict().values(), other.state_dict().values(), strict=True)
    return max(float((ours - theirs).abs().max()) for ours, theirs in pairs)


@pytest.mark.parametrize(
    ("kind", "optimizer", "schedule"),
    [
        *(("llama", optimizer, "cosine") for optimizer in choices_of("optimizer")),
        *(("opt", "adamw_torch", schedule) for schedule in choices_of("lr_scheduler")),  # with biases and LayerNorms
    ],
)
def test_each_optimiser_and_schedule_gives_the_weights_that_transformers_does(engine_for, kind, optimizer, schedule):
    import transformers

    untuned = tiny.in_memory(kind, dropout=0.0, ffn_dim=64)
    ours, theirs = copy.deepcopy(untuned), copy.deepcopy(untuned)
    shared = {"learning_rate": 1e-2, "weight_decay": 2.0, "max_grad_norm": 0.5}
    engine = engine_for(ours, optimizer=optimizer, lr_scheduler=schedule, warmup_ratio=0.5, **shared)
    for step in range(STEPS):
        take_step(engine, step)
    arguments = transformers.TrainingArguments(
        use_cpu=True,
        optim=optimizer,
        lr_scheduler_type=schedule,
        warmup_steps=2,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        **shared,
    )
    transformers.Trainer(theirs, arguments, train_dataset=[example(step) for step in range(STEPS)]).train()
    assert largest_difference(ours, untuned) > 1e-3
    assert largest_difference(ours, theirs) < 1e-6


@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "gemma3"])  # the last two are saved under other names
def test_full_tuning_goes_on_from_all_of_its_checkpoints_weights(engine_for, kind):
    import transformers

    folder = architectures.build(kind, Path("model"))
    auto = transformers.AutoModelForImageTextToText if kind == "gemma3" else transformers.AutoModelForCausalLM
    straight, resumed = (engine_for(auto.from_pretrained(folder), warmup_ratio=0.0) for _ in range(2))
    take_step(straight, 0)
    straight.save_checkpoint(Path("checkpoint"))
    resumed.load_checkpoint(Path("checkpoint"))
    for engine in (straight, resumed):
        take_step(engine, 1)
    assert largest_difference(straight.model, resumed.model) == 0


@pytest.mark.parametrize("optimizer", choices_of("optimizer"))
def test_flat_adapters_train_as_separate_ones_do_and_each_goes_on_from_the_others_checkpoint(
    models, engine_for, optimizer
):
    import peft
    import torch

    from sweeper.training.strategies.flat import FlatEngine
    from sweeper.training.strategies.unsharded import UnshardedEngine

    train = {"optimizer": optimizer, "weight_decay": 2.0, "max_grad_norm": 0.5, "warmup_ratio": 0.0}
    settings = TrialSettings.of(load_spec(tiny.spec_for(models("mistral"), __file__, train=train)), {})
    ranks = SimpleNamespace(device=torch.device("cpu"), size=1, is_first=True, broadcast=lambda values: None)
    config = peft.LoraConfig(r=3, target_modules="all-linear", modules_to_save=["norm", "lm_head"])
    untuned = peft.get_peft_model(tiny.in_memory("llama"), config)
    kinds = (FlatEngine, UnshardedEngine)
    flat, separate = (kind(copy.deepcopy(untuned), settings, STEPS, ranks) for kind in kinds)
    for step in range(2):
        assert float(take_step(flat, step)) == pytest.approx(float(take_step(separate, step)), rel=1e-5)
    flat.save_checkpoint(Path("flat"))
    separate.save_checkpoint(Path("separate"))
    crossed = [kind(copy.deepcopy(untuned), settings, STEPS, ranks) for kind in kinds]
    crossed[0].load_checkpoint(Path("separate"))
    crossed[1].load_checkpoint(Path("flat"))
    for engine in (flat, separate, *crossed):
        take_step(engine, 2)
    assert largest_difference(separate.model, untuned) > 1e-4
    assert all(largest_difference(engine.model, separate.model) < 2e-5 for engine in (flat, *crossed))
    trained = [weight for weight in crossed[0].model.parameters() if weight.requires_grad]
    assert (
        len({(weight.untyped_storage().data_ptr(), weight.grad.untyped_storage().data_ptr()) for weight in trained})
        == 1
    )


def test_in_fp16_an_overflow_skips_its_step_and_the_loss_scale_outlives_a_checkpoint(engine_for, monkeypatch):
    import accelerate
    import torch

    class ScalingOnTheCpu(accelerate.Accelerator):
        """Sets up what accelerate does only for a GPU."""

        def __init__(self, **options):
            super().__init__(**options)
            self.native_amp = True
            self.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    monkeypatch.setattr("sweeper.training.strategies.engine.Accelerator", ScalingOnTheCpu)
    untuned = tiny.in_memory("llama")
    settings = {"dtype": "fp16", "warmup_ratio": 0.0, "optimizer": "adamw_torch"}
    engine, resumed = (engine_for(copy.deepcopy(untuned), **settings) for _ in range(2))
    first_rate = engine.learning_rate
    take_step(engine, 0, factor=1e9)
    assert largest_difference(engine.model, untuned) == 0 and engine.learning_rate == first_rate

    norm = take_step(engine, 0)
    untuned(**{name: values[None] for name, values in example(0).items()}).loss.backward()
    assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(untuned.parameters(), 1.0)), rel=0.01)
    assert largest_difference(engine.model, untuned) > 0 and engine.learning_rate < first_rate

    engine.save_checkpoint(Path("checkpoint"))
    resumed.load_checkpoint(Path("checkpoint"))
    assert resumed.accelerator.scaler.get_scale() == 512
