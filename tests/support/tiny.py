"""Tiny models with real architectures, and made-up rows for them."""

import json
import random
from pathlib import Path

WORDS = ["red", "green", "blue", "fox", "owl", "cat", "runs", "sleeps", "sings", "under"]
WORDS += ["over", "beside", "the", "a", "old", "small", "river", "hill", "barn"]
LLAMA3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def sentence(rng, shortest=2, longest=9):
    return " ".join(rng.choices(WORDS, k=rng.randint(shortest, longest)))


def pairs(count, seed=0, longest=9):
    rng = random.Random(seed)
    prompts = [f"{index} {sentence(rng, longest=longest)}" for index in range(count)]
    return [{"prompt": f"Say {prompt}:", "completion": " " + prompt.split(" ", 1)[1]} for prompt in prompts]


def preferences(count, seed=0):
    """The chosen answer repeats the prompt's words."""
    rng = random.Random(seed + 1)
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f" {sentence(rng, 1, 5)} owl owl"}
        for row in pairs(count, seed)
    ]


def labelled(count, seed=0):
    """The label is the animal that the text ends with."""
    rng, animals = random.Random(seed), ["fox", "owl", "cat"]
    return [{"text": f"{n} {sentence(rng)} {animals[n % 3]}", "label": animals[n % 3]} for n in range(count)]


def tagged(count, seed=0):
    """The labels are the animals that the text names, of which the fox is by far the commonest."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        animals = [name for name, share in (("fox", 0.7), ("owl", 0.35), ("cat", 0.25)) if rng.random() < share]
        rows.append({"text": f"{number} the hill {' '.join(animals)}", "labels": animals})
    return rows


def graded(count, seed=0, unit=1.0, offset=0.0):
    """The label grows with the animal that the text ends with."""
    grades = {"fox": 0.25, "owl": 1.0, "cat": 2.5}
    return [row | {"label": offset + unit * grades[row["label"]]} for row in labelled(count, seed)]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(Path(path).absolute())


def build_tokenizer(kind):
    """Byte-level, so that any text survives. Mistral and Llama add a BOS and have no pad token; T5 adds an EOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    special = ["<pad>", "</s>", "<s>"] + ([*LLAMA3_TOKENS, "<|finetune_right_pad_id|>"] if kind == "llama" else [])
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        show_progress=False, special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    core.train_from_iterator([" ".join(WORDS * 2), "Say User Assistant"], trainer)
    if template := {"mistral": "<s> $A", "llama": "<s> $A", "t5": "$A </s>"}.get(kind):
        core.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 2), ("</s>", 1)])
    pad = {"pad_token": "<pad>"} if kind in ("t5", "bloom") else {}
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", bos_token="<s>", **pad)


def build_model(kind, folder, **changes):
    import torch
    import transformers

    if "bert" in kind:
        return build_encoder(kind, folder)
    tokenizer = build_tokenizer(kind)
    # Weights larger than usual: near zero every token has the same loss, and no mistake would show.
    llama = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama |= {"num_key_value_heads": 2, "initializer_range": 0.1}
    sizes = {
        "mistral": llama,
        "llama": llama,
        "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1},
        "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        "t5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
        | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
    }[kind]
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 2, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **ids | sizes | changes)
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def build_encoder(kind, folder):
    """As a masked language model is published: BERT's has no pooler, and none has a head for labels."""
    import torch
    import transformers
    from tokenizers import processors

    core = build_tokenizer("gpt2").backend_tokenizer
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 2), ("</s>", 1)]
    )
    names = ["input_ids", *["token_type_ids"] * (kind == "bert"), "attention_mask"]
    tokens = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "model_input_names": names}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=48, **tokens)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if kind == "distilbert":
        sizes = {"dim": 64, "hidden_dim": 64, "n_layers": 2, "n_heads": 4}
        sizes |= dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": 0, "max_position_embeddings": 50, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def in_memory(kind, **changes):
    """A causal model of any architecture that takes Llama's names for its sizes, with 100 tokens and no tokenizer."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 100, "initializer_range": 0.1, "eos_token_id": 1}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | changes))


def spec_for(model, data, /, **sections):
    """A quick fp32 study on the CPU. Each section is laid over these defaults."""
    spec = {
        "study": "tiny",
        "model": {"name": model, "dtype": "fp32"},
        "data": {"train": data, "eval": 0.3},
        "train": {"learning_rate": 5e-3, "batch_size": 7},
        "sweep": {"pruner": "none", "select": "last", "generation": {"max_new_tokens": 3}},
        "resources": {"devices": "cpu"},
        "wandb": {"mode": "disabled"},
    }
    for name, value in sections.items():
        spec[name] = spec.get(name, {}) | value if isinstance(value, dict) else value
    spec["train"] = {name: value for name, value in spec["train"].items() if name not in spec.get("search", {})}
    return spec


def on_ranks(count, **more):
    return {"devices": f"cpu:{count}", "devices_per_trial": count, **more}
