"""Scores and training done the slow, plain way: one example at a time, with none of sweeper's training code."""

import math

import numpy as np

from sweeper.data.prepared import Prepared


def examples_of(study, name):
    (variant,) = study.record().variants
    prepared = Prepared(variant.study.folder.data / variant.data)
    return list(prepared.split(name).labelled(prepared.read_summary().encoder_decoder))


def load_base(spec, path=None, device="cpu"):
    import torch
    import transformers

    path = path or spec.model.name
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[spec.model.dtype]
    options = {"dtype": dtype, "device_map": device}
    if spec.model.quantization != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=spec.model.quantization == "int8",
            load_in_4bit=spec.model.quantization != "int8",
            bnb_4bit_quant_type=spec.model.quantization.replace("int8", "nf4"),
            bnb_4bit_use_double_quant=spec.model.double_quant,
            bnb_4bit_compute_dtype=dtype,
        )
        if spec.train.modules_to_save:
            options["quantization_config"].llm_int8_skip_modules = ["lm_head", *spec.train.modules_to_save]
    options["trust_remote_code"] = spec.model.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=spec.model.trust_remote_code)
    kind = "ForSeq2SeqLM" if config.is_encoder_decoder else "ForCausalLM"
    kind = {"mistral3": "ForImageTextToText", "own": ""}.get(config.model_type, kind)
    if spec.train.task.has_head:
        kind = "ForSequenceClassification"
        options["num_labels"] = 1 if spec.train.objective in ("reward", "regression") else 3
        if "quantization_config" in options:
            options["quantization_config"].llm_int8_skip_modules = [
                "score",
                "classifier",
                "pre_classifier",
                "bert.pooler",
            ]
    if hasattr(config, "quantization_config"):
        options.pop("quantization_config", None)
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(path, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16 and breaks later gradients
    return model


def reload(study, trial, device="cpu"):
    import peft
    import transformers

    if study.spec.train.method == "full":
        return load_base(study.spec, trial.weights, device)
    base = load_base(study.spec, device=device)
    if (
        size := len(transformers.AutoTokenizer.from_pretrained(trial.weights))
    ) > base.config.get_text_config().vocab_size:
        base.resize_token_embeddings(size)
    return peft.PeftModel.from_pretrained(base, trial.weights)


def summed_loss(model, example):
    """transformers' own mean loss for one example, times its number of targets."""
    import torch

    count = sum(label != -100 for label in example["labels"])
    return model(
        **{name: torch.tensor([ids], device=model.device) for name, ids in example.items()}
    ).loss * count, count


def score(model, examples):
    import torch

    with torch.no_grad():
        losses, counts = zip(*(summed_loss(model.eval(), example) for example in examples), strict=True)
    return sum(float(loss) for loss in losses) / sum(counts)


def reloaded_score(study, trial, device="cpu"):
    return score(reload(study, trial, device), examples_of(study, "eval"))


def answers(model, tokenizer, prompts, most, stops=None):
    """transformers' own `generate`, for one prompt of token ids at a time."""
    import torch

    texts = []
    for ids in prompts:
        options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": stops or tokenizer.eos_token_id}
        made = model.eval().generate(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **options)
        texts.append(tokenizer.decode(made[0, len(ids) :], skip_special_tokens=True))
    return texts


def train(study, params, seed=None, device="cpu", examples=None, share=1.0):
    """The model that the study's settings should give, by a bare loop that stops at that share of its schedule."""
    import peft
    import torch
    import transformers

    spec, examples = study.spec, examples or examples_of(study, "train")
    settings, seed = spec.train_with(params), spec.seed if seed is None else seed
    model = load_base(spec, device=device)
    if settings.method == "lora":
        torch.manual_seed(seed)
        config = peft.LoraConfig(
            r=settings.lora_r,
            lora_alpha=settings.alpha,
            target_modules=settings.target_modules,
            use_rslora=settings.use_rslora,
            use_dora=settings.use_dora,
            modules_to_save=settings.modules_to_save or None,
        )
        model = peft.get_peft_model(model, config)
    steps, left, epoch = [], round(len(examples) * settings.epochs), 0
    while left:
        order = list(np.random.RandomState([seed, epoch]).permutation(len(examples)))[:left]
        steps += [order[start : start + settings.batch_size] for start in range(0, len(order), settings.batch_size)]
        left, epoch = left - len(order), epoch + 1
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        {"params": [weight], "weight_decay": 0 if "norm" in name or "bias" in name else settings.weight_decay}
        for name, weight in trained.items()
    ]
    optimizer = (torch.optim.SGD if settings.optimizer == "sgd" else torch.optim.AdamW)(groups, settings.learning_rate)
    warmup = math.ceil(settings.warmup_ratio * len(steps)) if len(steps) > 1 else 0
    schedule = transformers.get_scheduler(settings.lr_scheduler, optimizer, warmup, len(steps))
    seen = 0
    for rows in steps:
        if seen >= share * sum(map(len, steps)):
            break
        seen += len(rows)
        losses, counts = zip(*(summed_loss(model.train(), examples[row]) for row in rows), strict=True)
        (sum(losses) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), settings.max_grad_norm or math.inf)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


def trained_score(study, params, seed=None, device="cpu"):
    return score(train(study, params, seed, device), examples_of(study, "eval"))


def tokenised(tokenizer, row):
    """A prompt and its completion as an example, with none of sweeper's data code."""
    prompt = tokenizer(row["prompt"])["input_ids"]
    answer = [*tokenizer(row["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
