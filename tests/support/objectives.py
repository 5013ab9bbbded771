"""Each objective's scores, one sequence at a time, and its training by TRL's or transformers' own trainer."""

import json
import math
from pathlib import Path

import numpy as np

from tests.support import reference, tiny

LABELS = ["cat", "fox", "owl"]


def rows_for(objective, count=42):
    return tiny.labelled(count) if objective == "classification" else tiny.preferences(count)


def spec_for(model, objective, rows=None, /, **sections):
    sections["train"] = {"objective": objective} | sections.get("train", {})
    return tiny.spec_for(model, tiny.write_jsonl("rows.jsonl", rows or rows_for(objective)), **sections)


def logits(model, example):
    """At the last token, whichever it is."""
    import torch

    model.config.pad_token_id = None
    given = {name: torch.tensor([example[name]]) for name in ("input_ids", "token_type_ids") if name in example}
    return model.eval()(**given).logits[0].detach().double()


def scores(study, model, untuned=None, split="eval"):
    import torch

    objective, examples = study.spec.train.objective, reference.examples_of(study, split)
    if objective == "classification":
        found = [(logits(model, each).log_softmax(0), each["labels"]) for each in examples]
        pairs = [(label, int(own.argmax())) for own, label in found]
        classes = {each for pair in pairs for each in pair}
        f1 = [2 * pairs.count((each, each)) / sum(pair.count(each) for pair in pairs) for each in classes]
        accuracy = np.mean([label == said for label, said in pairs])
        return {
            "eval_loss": np.mean([-own[label] for own, label in found]),
            "accuracy": accuracy,
            "macro_f1": np.mean(f1),
        }
    if objective == "reward":
        margins = np.array(
            [float(logits(model, each["chosen"]) - logits(model, each["rejected"])) for each in examples]
        )
        return {"eval_loss": np.log1p(np.exp(-margins)).mean(), "preference_accuracy": (margins > 0).mean()}
    untuned = untuned or reference.load_base(study.spec)

    def gain(side):
        with torch.no_grad():
            return float(reference.summed_loss(untuned.eval(), side)[0] - reference.summed_loss(model.eval(), side)[0])

    margins = np.array([gain(each["chosen"]) - gain(each["rejected"]) for each in examples])
    loss = reference.score(model, [each["chosen"] for each in examples])
    found = {"preference_accuracy": (margins > 0).mean(), "preference_margin": margins.mean()}
    return found | {"eval_loss": loss, "perplexity": math.exp(loss)}


def stored_scores(trial):
    point = next(point for point in trial.history if point["progress"] == trial.selected_at)
    return {name: value for name, value in point.items() if name != "progress"}


def trained_by_library(study, params):
    """The adapter, and each step's loss. The library gets the file's rows, in the study's order, and tokenises them."""
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from trl.experimental import orpo

    spec, record = study.spec, study.record()
    train, rows = spec.train_with(params), list(map(json.loads, Path(spec.data.train).read_text().splitlines()))
    kept = np.load(record.folder.data / record.plain_variant.data / "train.rows.npy")
    rows = [rows[number] for number in kept[np.random.RandomState([spec.seed, 0]).permutation(len(kept))]]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(spec.model.name), reference.load_base(spec)
    tokenizer.pad_token, model.config.pad_token_id = "<pad>", 0
    task = "SEQ_CLS" if train.objective in ("reward", "classification") else "CAUSAL_LM"
    torch.manual_seed(spec.seed)
    config = peft.LoraConfig(task_type=task, r=train.lora_r, lora_alpha=train.alpha, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    given = {"output_dir": "library", "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    given |= {"optim": "sgd", "learning_rate": train.learning_rate, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    given |= {"per_device_train_batch_size": train.batch_size, "num_train_epochs": 1, "logging_steps": 1}
    given |= {"train_sampling_strategy": "sequential"}
    if train.objective == "classification":
        rows = [tokenizer(row["text"]) | {"label": LABELS.index(row["label"])} for row in rows]
    kind, arguments = {
        "dpo": lambda: (trl.DPOTrainer, trl.DPOConfig(beta=train.beta, loss_type=[train.dpo_loss], **given)),
        "orpo": lambda: (orpo.ORPOTrainer, orpo.ORPOConfig(beta=train.beta, remove_unused_columns=False, **given)),
        "reward": lambda: (trl.RewardTrainer, trl.RewardConfig(**given)),
        "classification": lambda: (transformers.Trainer, transformers.TrainingArguments(**given)),
    }[train.objective]()
    data = datasets.Dataset.from_list(list(map(dict, rows)))
    trainer = kind(model=model, args=arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return peft.get_peft_model_state_dict(model, adapter_name="default"), losses
