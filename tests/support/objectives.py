"""Each objective's scores, one sequence at a time, and its training by TRL's or transformers' own trainer."""

import json
import math
from pathlib import Path

import numpy as np

from tests.support import reference, tiny

LABELS = ["cat", "fox", "owl"]


def rows_for(objective, count=42):
    makers = {"classification": tiny.labelled, "multilabel": tiny.tagged, "regression": tiny.graded}
    return makers.get(objective, tiny.preferences)(count)


def spec_for(model, objective, rows=None, /, **sections):
    sections["train"] = {"objective": objective} | sections.get("train", {})
    return tiny.spec_for(model, tiny.write_jsonl("rows.jsonl", rows or rows_for(objective)), **sections)


def logits(model, example):
    """At the last token, whichever it is."""
    import torch

    model.config.pad_token_id = None
    given = {name: torch.tensor([example[name]]) for name in ("input_ids", "token_type_ids") if name in example}
    return model.eval()(**given).logits[0].detach().double()


def multilabel_scores(labels, probabilities):
    """From multi-hot rows. A class that nothing has or is given counts as 0, as in scikit-learn."""
    labels, probabilities = np.array(labels, bool), np.array(probabilities)
    said = probabilities > 0.5
    right, seen = (labels & said).sum(0), labels.sum(0) + said.sum(0)
    return {
        "eval_loss": -np.log(np.where(labels, probabilities, 1 - probabilities)).mean(),
        "micro_f1": 2 * right.sum() / seen.sum(),
        "macro_f1": np.mean(2 * right / np.maximum(seen, 1)),
    }


def regression_scores(labels, predictions):
    from scipy.stats import spearmanr

    errors = np.array(predictions) - labels
    return {
        "eval_loss": np.mean(errors**2),
        "mae": np.abs(errors).mean(),
        "rmse": np.sqrt(np.mean(errors**2)),
        "spearman": spearmanr(labels, predictions).statistic,
    }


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
    if objective == "multilabel":
        probabilities = [logits(model, each).sigmoid().tolist() for each in examples]
        return multilabel_scores([each["labels"] for each in examples], probabilities)
    if objective == "regression":
        return regression_scores(
            [each["labels"] for each in examples], [logits(model, each).item() for each in examples]
        )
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
    task = "SEQ_CLS" if train.task.has_head else "CAUSAL_LM"
    torch.manual_seed(spec.seed)
    config = peft.LoraConfig(task_type=task, r=train.lora_r, lora_alpha=train.alpha, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    given = {"output_dir": "library", "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    given |= {"optim": "sgd", "learning_rate": train.learning_rate, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    given |= {"per_device_train_batch_size": train.batch_size, "num_train_epochs": 1, "logging_steps": 1}
    given |= {"train_sampling_strategy": "sequential"}
    if train.task.rows == "labels":
        labels = library_labels(train.objective, rows)
        rows = [tokenizer(row["text"]) | {"labels": label} for row, label in zip(rows, labels, strict=True)]
        more = {"compute_loss_func": weighted_loss(labels)} if train.class_weights == "balanced" else {}
        data = datasets.Dataset.from_list(list(map(dict, rows)))
        arguments = transformers.TrainingArguments(**given)
        return trained_by(
            transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, **more)
        )
    kind, arguments = {
        "dpo": lambda: (trl.DPOTrainer, trl.DPOConfig(beta=train.beta, loss_type=[train.dpo_loss], **given)),
        "orpo": lambda: (orpo.ORPOTrainer, orpo.ORPOConfig(beta=train.beta, remove_unused_columns=False, **given)),
        "reward": lambda: (trl.RewardTrainer, trl.RewardConfig(**given)),
    }[train.objective]()
    data = datasets.Dataset.from_list(list(map(dict, rows)))
    return trained_by(kind(model=model, args=arguments, train_dataset=data, processing_class=tokenizer))


def library_labels(objective, rows):
    """A decoder learns a regression's labels over their root mean square."""
    if objective == "classification":
        return [LABELS.index(row["label"]) for row in rows]
    if objective == "multilabel":
        return [[float(name in row["labels"]) for name in LABELS] for row in rows]
    values = np.array([row["label"] for row in rows])
    return (values / np.sqrt(np.mean(values**2))).tolist()


def weighted_loss(labels):
    """torch's own, with the weights that scikit-learn calls balanced, or with those that torch's docs advise."""
    import torch

    labels = torch.tensor(labels)
    if labels.ndim == 1:
        loss = torch.nn.CrossEntropyLoss(weight=len(labels) / (len(LABELS) * labels.bincount()))
    else:
        loss = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - labels).sum(0) / labels.sum(0))
    return lambda outputs, labels, num_items_in_batch: loss(outputs.logits, labels)


def trained_by(trainer):
    import peft

    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return peft.get_peft_model_state_dict(trainer.model, adapter_name="default"), losses
