"""`SweeperCallback`, and the script's helpers outside a sweep."""

import signal
from pathlib import Path

import pytest

import sweeper
from tests.support.commands import (
    background,
    cli,
    cli_json,
    scores_of,
    script_spec,
    states,
    trials,
    wait_for,
)
from tests.support.search import park_at_every_evaluation


@pytest.mark.integration
def test_the_callback_reports_a_real_trainers_evaluations_but_not_its_test_score_and_stops_it(models):
    body = f"""
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    rows = [{{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}}] * 8
    args = TrainingArguments("out", learning_rate=x, max_steps=8, eval_strategy="steps", eval_steps=2, logging_steps=1,
                             lr_scheduler_type="constant", save_strategy="no", report_to="none", use_cpu=True)
    model = AutoModelForCausalLM.from_pretrained({models("mistral")!r})
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows)
    trainer.add_callback(sweeper.SweeperCallback())
    trainer.train()
    if x > 1e-4:
        trainer.evaluate(rows)
    losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
    trainer.evaluate([{{"input_ids": [5, 6], "labels": [5, 6]}}])
    print("last", trainer.state.global_step, losses)
    """
    cli("run", script_spec(body, search={"x": [1e-3, 1e-6]}, sweep={"pruner": "halving", "start_from": [{"x": 1e-3}]}))
    assert states() == ["complete", "pruned"]
    for trial, steps in zip(trials(), (8, 2), strict=True):
        losses = [point["eval_loss"] for point in trial.history]
        assert f"last {steps} {losses}" in cli("logs", "demo", trial.number).stdout


def test_outside_a_sweep_the_script_helpers_do_nothing():
    assert (sweeper.params(), sweeper.report_metrics(0.5, eval_loss=1)) == ({}, True)
    assert sweeper.last_checkpoint() is None and not list(sweeper.checkpoint_dir().iterdir())


RESUMABLE_TRAINER = """
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
rows = [{{"input_ids": [5, n, 7], "labels": [5, n, 7]}} for n in range(10, 30)]
args = TrainingArguments(os.environ["SWEEPER_TRIAL_DIR"], learning_rate=x, max_steps=16, per_device_train_batch_size=2,
                         eval_strategy="steps", eval_steps=0.5, save_strategy="no", report_to="none", use_cpu=True)

class Gate(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        Path(f"at-{{state.global_step}}").touch()
        while state.global_step == 2 and Path("hold").exists():
            time.sleep(0.02)

model = AutoModelForCausalLM.from_pretrained({model!r})
trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[sweeper.SweeperCallback(), Gate()])
trainer.train(resume_from_checkpoint=sweeper.last_checkpoint())
trainer.evaluate()
trainer.save_model()
"""


@pytest.mark.faults
@pytest.mark.parametrize(
    "launcher",
    [["python"], ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]],
    ids=["alone", "two ranks"],
)
def test_a_trainer_that_is_paused_and_parked_ends_with_the_same_weights(models, monkeypatch, launcher):
    body, sweep = RESUMABLE_TRAINER.format(model=models("mistral")), {"trials": 1, "evaluate_at": [0.5]}
    spec = script_spec(body, command=[*launcher, "demo.py"], resumable=True, search={"x": [1e-3]}, sweep=sweep)
    Path("hold").touch()
    with background("run", spec) as driver:
        wait_for(lambda: Path("at-2").exists())
        driver.send_signal(signal.SIGINT)
        wait_for(lambda: "Pausing" in Path("driver.log").read_text())
        Path("hold").unlink()
        assert driver.wait(60) == 130
    assert 3 / 16 <= trials()[0].progress <= 6 / 16
    park_at_every_evaluation(monkeypatch)
    assert cli_json("run", spec, "--set", "sweep.pruner=auto")["spent"] == 1
    cli("run", spec, "--set", "study=straight")

    (ours,), (theirs,) = trials(), trials("straight")
    assert (ours.attempts, scores_of(ours)) == (3, scores_of(theirs))
    assert len({Path(trial.weights, "model.safetensors").read_bytes() for trial in (ours, theirs)}) == 1
    assert [path.name for path in Path("sweeps/demo").rglob("checkpoint-*")] == ["checkpoint-8"]
