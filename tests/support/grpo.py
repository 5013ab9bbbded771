"""A tiny model whose sampled answers end, rewards that tell what they were given, and TRL's trainer on the same."""

import json
from pathlib import Path

import numpy as np

from tests.support import reference, tiny

MOST_TOKENS = 6
# `told` prints each sampled group into its trial's log. It passes over some answers, and is constant on some rows.
REWARDS = """
import json

def told(completion_ids, number, trainer_state, **kwargs):
    if trainer_state.max_steps > 1:
        for row, ids in zip(number, completion_ids):
            print("sampled", json.dumps([trainer_state.global_step, row, ids]))
    return evens(completion_ids, number)

def evens(completion_ids, number, **kwargs):
    shares = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
    return _with_gaps(shares, completion_ids, number, every=7)

def length(completions, completion_ids, number, **kwargs):
    return _with_gaps(map(len, completions), completion_ids, number, every=14)

def _with_gaps(scores, completion_ids, rows, every):
    return [score * (row % 3 > 0) if ids[0] % every else None for score, ids, row in zip(scores, completion_ids, rows)]
"""


def build_model(folder, ending=3.6):
    """`ending` is the end token's usual logit. By default, answers differ in length, and only some are cut off."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.build_model("mistral", folder))
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 3
        states = model.model(torch.randint(model.config.vocab_size, (16, 12))).last_hidden_state
        usual = states.mean((0, 1))
        model.lm_head.weight -= torch.outer(model.lm_head.weight @ usual, usual) / usual.square().sum()
        model.lm_head.weight[1] = ending * usual / usual.square().sum()
        model.lm_head.weight[2:] *= 1.5
    model.save_pretrained(folder)
    return str(folder)


def prompts(count=30):
    return [{"prompt": row["prompt"], "number": number} for number, row in enumerate(tiny.pairs(count))]


def spec_for(model, rows=None, rewards=REWARDS, /, **sections):
    Path("rewards.py").write_text(rewards)
    sections.setdefault("metrics", {name: {"reward": f"rewards.py:{name}"} for name in ("told", "length")})
    train = {"objective": "grpo", "batch_size": 4, "group_size": 3, "max_steps": 3, "lora_r": 4}
    train["rewards"] = dict(zip(sections["metrics"], (1, 0.1), strict=False))
    sections["train"] = train | sections.get("train", {})
    sweep = sections.get("sweep", {})
    generation = {"max_new_tokens": MOST_TOKENS, "probe_prompts": 0} | sweep.get("generation", {})
    sections["sweep"] = {"evaluate_at": [1], **sweep, "generation": generation}
    return tiny.spec_for(model, tiny.write_jsonl("rows.jsonl", rows or prompts()), **sections)


def sampled(study, trial=0):
    """Returns each group's answers, by step and row. A step that was taken again counts as it last was."""
    groups = {}
    size = study.spec.train_with(study.trial(trial).params).group_size
    for log in study.record().folder.trial(trial).path.glob("rank-*.log"):
        for line in log.read_text().splitlines():
            if "sampled [" in line:
                step, row, ids = json.loads(line.partition("sampled ")[2])
                groups[step, row] = [*groups.get((step, row), []), ids][-size:]
    return groups


def steps_of(study, trial=0):
    with study.store.read() as reader:
        return [point for point in reader.curve(trial) if "train_loss" in point]


def weights_of(trial):
    from safetensors.torch import load_file

    return load_file(next(Path(trial.weights).glob("*.safetensors")))


def trained_by_trl(study, trial, base=None):
    """Returns the weights and each step's log. GRPOTrainer is given the trial's answers, and samples none."""
    import runpy

    import datasets
    import peft
    import torch
    import transformers
    import trl

    spec = study.spec
    train = spec.train_with(trial.params)
    groups = sampled(study, trial.number)
    rows = list(map(json.loads, Path(spec.data.train).read_text().splitlines()))
    kept = np.load(study.record().folder.data / study.record().plain_variant.data / "train.rows.npy")
    rows = [rows[number] for number in kept[np.random.RandomState([spec.seed, 0]).permutation(len(kept))]]

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *arguments, **options):
            step = self.state.global_step
            asked = rows[step * train.batch_size : (step + 1) * train.batch_size]
            return [ids for row in asked for ids in groups[step, row["number"]]], None, None

    tokenizer = transformers.AutoTokenizer.from_pretrained(spec.model.name, pad_token="<pad>")
    model = base or reference.load_base(spec)
    if train.method == "lora":
        torch.manual_seed(spec.seed)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=train.alpha, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    config = trl.GRPOConfig(
        "library",
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        optim="sgd",
        learning_rate=train.learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=train.max_steps,
        shuffle_dataset=False,
        per_device_train_batch_size=train.batch_size * train.group_size,
        num_generations=train.group_size,
        max_completion_length=MOST_TOKENS,
        temperature=train.temperature,
        beta=train.beta,
        loss_type=train.grpo_loss,
        reward_weights=list(train.rewards.values()),
    )
    functions = runpy.run_path("rewards.py")
    data = datasets.Dataset.from_list(rows)
    trainer = Replaying(model, [functions["evens"], functions["length"]], config, data, processing_class=tokenizer)
    trainer.train()
    weights = peft.get_peft_model_state_dict(model) if train.method == "lora" else model.state_dict()
    return weights, [line for line in trainer.state.log_history if "loss" in line]
