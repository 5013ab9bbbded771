"""A sweep as people write it with Optuna and TRL alone, to compare sweeper with: `baseline.py plain|tuned JOB.json`.

"plain" keeps TRL's defaults, starts a process for each trial and prunes nothing. "tuned" stays in one process, turns
activation checkpointing off, takes the faster attention, groups by length and uses MedianPruner. speed.py writes the
job and reads `result.json` from the working directory.
"""

import json
import subprocess
import sys
from pathlib import Path

# Under `data`, for sweeper to train on just the tokens that a baseline does.
SAME_ROWS = {"format": "bare", "overlap": "keep", "test": None}


def load_base(job: dict, attention: str | None = None):
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[job["dtype"]]
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=dtype, quantization_config=nf4, device_map=device, attn_implementation=attention
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # otherwise gradients are wrong after the first evaluation
    return model


def train(job: dict, params: dict, number: int, tuned: bool, should_stop=lambda step, loss: False) -> float:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    losses = []

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            before = (state.global_step - 1) / state.max_steps
            now = state.global_step / state.max_steps
            control.should_evaluate = any(before < at <= now for at in job["evaluate_at"])

        def on_evaluate(self, args, state, control, metrics, **_):
            losses.append(metrics["eval_loss"])
            control.should_training_stop = should_stop(len(losses), losses[-1])

    on_cpu = not torch.cuda.is_available()
    faster = {"activation_checkpointing": False, "train_sampling_strategy": "group_by_length"} if tuned else {}
    arguments = SFTConfig(
        output_dir=f"trial-{number}",
        use_cpu=on_cpu,
        bf16=job["dtype"] == "bf16",
        num_train_epochs=1,
        learning_rate=params["learning_rate"],
        weight_decay=params.get("weight_decay", 0.0),
        per_device_train_batch_size=params["batch_size"],
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        save_strategy="no",
        report_to="none",
        **faster,
    )
    trainer = SFTTrainer(
        load_base(job, "eager" if tuned and on_cpu and job["dtype"] == "bf16" else None),
        args=arguments,
        train_dataset=Dataset.from_list(job["train"]),
        eval_dataset=Dataset.from_list(job["eval"]),
        peft_config=LoraConfig(r=params["lora_r"], lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Watch()],
    )
    trainer.train()
    trainer.save_model()
    return losses[-1]


def sweep(kind: str, path: Path) -> None:
    import optuna

    job = json.loads(path.read_text())

    def objective(trial: optuna.Trial) -> float:
        params = {
            name: trial.suggest_categorical(name, span) if isinstance(span, list) else trial.suggest_float(name, **span)
            for name, span in job["search"].items()
        }
        if kind == "plain":
            subprocess.run([sys.executable, __file__, "trial", path, json.dumps(params), str(trial.number)], check=True)
            return float(Path(f"trial-{trial.number}/loss").read_text())
        pruned = False

        def should_stop(step: int, loss: float) -> bool:
            nonlocal pruned
            trial.report(loss, step)
            pruned = step < len(job["evaluate_at"]) and trial.should_prune()
            return pruned

        loss = train(job, params, trial.number, True, should_stop)
        if pruned:
            raise optuna.TrialPruned
        return loss

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner())
    for point in job["start_from"]:
        study.enqueue_trial(point)
    study.optimize(objective, n_trials=job["trials"])
    best = {"weights": str(Path(f"trial-{study.best_trial.number}").absolute()), "params": study.best_params}
    Path("result.json").write_text(json.dumps(best))


if __name__ == "__main__":
    if sys.argv[1] == "trial":
        loss = train(json.loads(Path(sys.argv[2]).read_text()), json.loads(sys.argv[3]), int(sys.argv[4]), False)
        Path(f"trial-{sys.argv[4]}/loss").write_text(str(loss))
    else:
        sweep(sys.argv[1], Path(sys.argv[2]))
