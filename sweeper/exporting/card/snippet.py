"""Writes the code in a model card: plain transformers, with the prompt put as training put it."""

from typing import Any

from sweeper.data.chat.facts import QUESTION
from sweeper.data.rows.formats import columns_in
from sweeper.exporting import precision
from sweeper.exporting.prompting import Head
from sweeper.exporting.usage import Usage
from sweeper.models import architectures
from sweeper.spec.settings import Data, Model, Spec

_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}
_TWO_TEXTS = '# for two texts: {"text": question, "text_pair": other}'
# By objective, the lines that print what the model makes of a text.
_LABELLING = {
    "classification": [f"print(scorer(question, truncation=True))  {_TWO_TEXTS}"],
    "multilabel": [
        f"labels = scorer(question, truncation=True, top_k=None)  {_TWO_TEXTS}",
        'print([label for label in labels if label["score"] > 0.5])',
    ],
    "regression": [f'print(scorer(question, truncation=True, function_to_apply="none"))  {_TWO_TEXTS}'],
}


def snippet(spec: Spec, usage: Usage) -> str:
    """Returns a program that loads the export and asks it one question."""
    if usage.head:
        lines = _scoring_program(spec, usage, usage.head)
    else:
        lines = _generating_program(spec, usage)
    return "\n".join(lines)


def _generating_program(spec: Spec, usage: Usage) -> list[str]:
    model, data = spec.built_in()
    template = (data.template or {}).get("prompt")
    imports, loading = _loading(spec, usage)
    return [
        *_first_imports(template),
        *imports,
        "",
        f"folder = {usage.folder!r}",
        f"tokenizer = AutoTokenizer.from_pretrained(folder{_trust(model)})",
        *loading,
        "",
        *_question(template, usage.row_format),
        *_inputs(data, usage),
        *_generation(usage),
    ]


def _first_imports(template: str | None) -> list[str]:
    if template:
        return ["import jinja2", "import torch"]
    return ["import torch"]


def _trust(model: Model) -> str:
    """Returns the last argument of each call that loads something, with its comma."""
    if model.trust_remote_code:
        return ", trust_remote_code=True"
    return ""


def _loading(spec: Spec, usage: Usage) -> tuple[list[str], list[str]]:
    """Returns the imports from PEFT and transformers, and the lines that load the model."""
    model, _ = spec.built_in()
    usual_class = f"AutoModelFor{spec.train.task.head(usage.encoder_decoder)}"
    model_class = usual_class
    if usage.config:
        model_class = architectures.model_class(spec.train.task, usage.config)
    options = f'dtype={_DTYPES[model.dtype]}, device_map="auto"'
    if not usage.is_adapter:
        imports = [f"from transformers import {model_class}, AutoTokenizer"]
        return imports, [f"model = {model_class}.from_pretrained(folder, {options}{_trust(model)})"]

    names = ["AutoTokenizer"]
    lines = []
    if quantization := _quantization(model, architectures.quantized_with(usage.config)):
        names.append(quantization.partition("(")[0])
        lines.append(f"quantization = {quantization}")
        options += ", quantization_config=quantization"
    options += _trust(model)

    if model_class == usual_class:
        from_peft = model_class.replace("Auto", "AutoPeft")
        lines.append(f"model = {from_peft}.from_pretrained(folder, {options})")
    else:  # PEFT has no auto class for it
        from_peft = "PeftConfig, PeftModel"
        names.insert(0, model_class)
        base = "PeftConfig.from_pretrained(folder).base_model_name_or_path"
        lines.append(f"model = {model_class}.from_pretrained({base}, {options})")
        lines.append("model = PeftModel.from_pretrained(model, folder)")
    return [f"from peft import {from_peft}", f"from transformers import {', '.join(names)}"], lines


def _quantization(model: Model, stored_with: str | None) -> str | None:
    """Returns the code for the config that loads the base model as training did, if it needs one."""
    if stored_with in architectures.DEQUANTISERS:
        return f"{architectures.DEQUANTISERS[stored_with]}(dequantize=True)"
    if stored_with or model.quantization == "none":
        return None
    if model.quantization == "int8":
        return "BitsAndBytesConfig(load_in_8bit=True)"
    return (
        f'BitsAndBytesConfig(\n    load_in_4bit=True, bnb_4bit_quant_type="{model.quantization}", '
        f"bnb_4bit_use_double_quant={model.double_quant}, bnb_4bit_compute_dtype={_DTYPES[model.dtype]}\n)"
    )


def _question(template: str | None, row_format: str) -> list[str]:
    """Returns the lines that set the variable `question`."""
    if template is None:
        question = "The start of a text" if row_format == "text" else QUESTION
        return [f"question = {question!r}"]
    row = {name: f"Your {name}" for name in columns_in(template)}
    return [
        f"row = {row!r}",
        f"template = {template!r}",
        "jinja = jinja2.Environment(keep_trailing_newline=True, undefined=jinja2.ChainableUndefined)",
        "question = jinja.from_string(template).render({'row': row, **row})",
    ]


def _inputs(data: Data, usage: Usage) -> list[str]:
    """Returns the lines that tokenise the question."""
    if usage.chat:
        return [
            f"messages = {_with_question(usage.chat.messages)}",
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")'
            ".to(model.device)",
        ]
    arguments = _prompt(data, usage, usage.opening or "")
    if usage.opening is not None:
        arguments += ", add_special_tokens=False"
    return [f'inputs = tokenizer({arguments}, return_tensors="pt").to(model.device)']


def _generation(usage: Usage) -> list[str]:
    """Returns the lines that generate the answer and print it."""
    limits = f"max_new_tokens={usage.max_new_tokens}, do_sample=False, eos_token_id={usage.stop_tokens}"
    answer = "output[0, inputs.input_ids.shape[1] :]"
    if usage.encoder_decoder:  # its output does not repeat the prompt
        answer = "output[0]"
    return [
        f"output = model.generate(**inputs, {limits})",
        f"answer = {answer}",
        f"print(tokenizer.decode([token for token in answer.tolist() if token not in {usage.stop_tokens}], "
        "skip_special_tokens=True))",
    ]


def _scoring_program(spec: Spec, usage: Usage, head: Head) -> list[str]:
    """Returns the program for a model with a head. It is a whole model: an adapter cannot hold labels."""
    model, data = spec.built_in()
    templates = data.template or {}
    dtype = "fp32" if precision.needs_fp32(spec, head.is_encoder) else model.dtype
    if spec.train.task.rows == "labels":
        template = templates.get("text")
        scoring = _LABELLING[spec.train.objective]
    else:
        template = templates.get("prompt")
        scoring = _reward(data, usage, head)
    return [
        *_first_imports(template),
        "from transformers import pipeline",
        "",
        f"folder = {usage.folder!r}",
        f'scorer = pipeline("text-classification", model=folder, dtype={_DTYPES[dtype]}{_trust(model)})',
        "",
        *_question(template, usage.row_format),
        *scoring,
    ]


def _reward(data: Data, usage: Usage, head: Head) -> list[str]:
    """Returns the lines that print a reward model's score for one answer."""
    options = 'function_to_apply="none"'
    if usage.chat:
        turns = f'[*{_with_question(usage.chat.messages)}, {{"role": "assistant", "content": answer}}]'
        text = f"scorer.tokenizer.apply_chat_template({turns}, tokenize=False)"
        options += ", add_special_tokens=False"
    elif head.is_encoder:
        text = f'{{"text": {_prompt(data, usage, "")}, "text_pair": answer}}'
        options += ", truncation=True"
    else:
        text = f"{_prompt(data, usage, usage.opening or '')} + answer"
        if data.add_special_tokens is not False:
            text += " + scorer.tokenizer.eos_token"
        if usage.opening is not None:
            options += ", add_special_tokens=False"
    return [
        "answer = 'An answer to be scored.'",
        f"text = {text}",
        f'print(scorer([text], {options})[0]["score"])',
    ]


def _prompt(data: Data, usage: Usage, opening: str) -> str:
    """Returns the code for the prompt that training would make of the question, after `opening`."""
    return _with_question(opening + usage.bare_prompt(data))


def _with_question(value: Any) -> str:
    """Returns the value as Python, with the variable `question` where its stand-in is."""
    if isinstance(value, list):
        return f"[{', '.join(map(_with_question, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_with_question(item)}" for name, item in value.items()) + "}"
    before, stand_in, after = value.rpartition(QUESTION)
    ends_prompt = not after or after.startswith("\n\n###")  # Alpaca's next heading may follow it
    if not stand_in or not ends_prompt:
        return repr(value)
    code = "question"
    if before:
        code = f"{before!r} + {code}"
    if after:
        code = f"{code} + {after!r}"
    return code
