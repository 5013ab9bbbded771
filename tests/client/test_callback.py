"""`SweeperCallback`, and the script's helpers outside a sweep."""

import sweeper
from tests.support.commands import (
    cli,
    script_spec,
    states,
    trials,
)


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
