"""The code in a model card: plain transformers, with the prompt put as training put it."""

from dataclasses import dataclass
from typing import Any

from sweeper.data.chat.facts import QUESTION
from sweeper.data.rows.examples import Pair
from sweeper.data.rows.formats import RowParser, columns_in
from sweeper.data.rows.row import Row
from sweeper.models import architectures
from sweeper.spec.settings import Data, Model, Spec

_DTYPES = {"bf16": "torch.bfloat16", "fp16": "torch.float16", "fp32": "torch.float32"}


@dataclass(frozen=True)
class Usage:
    """How an export is loaded and asked."""

    folder: str
    is_adapter: bool
    encoder_decoder: bool
    row_format: str
    stop_tokens: list[int]
    messages: list[dict[str, Any]] | None  # for a chat
    opening: str | None  # text to put first, where the tokenizer's own special tokens are not those of training
    config: dict[str, Any]  # the base model's, if it is at hand
    head: dict[str, Any] | None = None  # of a model that scores texts
    max_new_tokens: int = 0
    systems_vary: bool = False
    has_tools: bool = False
    has_new_template: bool = False  # its chat template is not the base model's


def snippet(spec: Spec, usage: Usage) -> str:
    model, data = spec.built_in()
    if usage.head:
        return _scoring(spec, usage)
    usual = f"AutoModelFor{spec.train.task.head(usage.encoder_decoder)}"
    kind = architectures.model_class(spec.train.task, usage.config) if usage.config else usual
    is_wrapped = usage.is_adapter and kind != usual  # PEFT has no auto class for it
    peft_kind = "PeftModel" if is_wrapped else kind.replace("Auto", "AutoPeft")
    trust, dtype = ", trust_remote_code=True" * model.trust_remote_code, _DTYPES[model.dtype]
    quantization = _quantization(model, dtype, architectures.quantized_with(usage.config)) if usage.is_adapter else ""
    names = [*[kind] * (is_wrapped or not usage.is_adapter), "AutoTokenizer", *quantization.split("(")[:1]]
    options = f'dtype={dtype}, device_map="auto"{", quantization_config=quantization" * bool(quantization)}{trust}'
    loading = [f"model = {peft_kind if usage.is_adapter else kind}.from_pretrained(folder, {options})"]
    if is_wrapped:
        loading = [
            f"model = {kind}.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path, {options})",
            "model = PeftModel.from_pretrained(model, folder)",
        ]
    limits = f"max_new_tokens={usage.max_new_tokens}, do_sample=False, eos_token_id={usage.stop_tokens}"
    template = (data.template or {}).get("prompt")
    lines = [
        *["import jinja2"] * bool(template),
        "import torch",
        *[f"from peft import {'PeftConfig, ' * is_wrapped}{peft_kind}"] * usage.is_adapter,
        f"from transformers import {', '.join(filter(None, names))}",
        "",
        f"folder = {usage.folder!r}",
        f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
        *[f"quantization = {quantization}"] * bool(quantization),
        *loading,
        "",
        *_question(template, usage.row_format),
        *_inputs(data, usage),
        f"output = model.generate(**inputs, {limits})",
        f"answer = output[0{'' if usage.encoder_decoder else ', inputs.input_ids.shape[1] :'}]",
        f"print(tokenizer.decode([token for token in answer.tolist() if token not in {usage.stop_tokens}], "
        "skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def _scoring(spec: Spec, usage: Usage) -> str:
    """The folder holds a whole model: an adapter has no place for labels."""
    (model, data), head = spec.built_in(), usage.head or {}
    options = f"model=folder, dtype={_DTYPES[model.dtype]}{', trust_remote_code=True' * model.trust_remote_code}"
    template = (data.template or {}).get("text" if head["labels"] else "prompt")
    lines = [*["import jinja2"] * bool(template), "import torch", "from transformers import pipeline", ""]
    lines += [f"folder = {usage.folder!r}", f'scorer = pipeline("text-classification", {options})', ""]
    lines += _question(template, usage.row_format)
    if head["labels"]:
        pair = '  # for two texts: {"text": question, "text_pair": other}'
        return "\n".join([*lines, f"print(scorer(question, truncation=True)){pair}"])
    options = 'function_to_apply="none"'
    if usage.messages is not None:
        turns = f'[*{_with_question(usage.messages)}, {{"role": "assistant", "content": answer}}]'
        text, options = (
            f"scorer.tokenizer.apply_chat_template({turns}, tokenize=False)",
            f"{options}, add_special_tokens=False",
        )
    elif head["encoder"]:
        text, options = f'{{"text": {_prompt(data, usage, "")}, "text_pair": answer}}', f"{options}, truncation=True"
    else:
        text = f"{_prompt(data, usage, usage.opening or '')} + answer"
        text += " + scorer.tokenizer.eos_token" * (data.add_special_tokens is not False)
        options += ", add_special_tokens=False" * (usage.opening is not None)
    return "\n".join(
        [
            *lines,
            "answer = 'An answer to be scored.'",
            f"text = {text}",
            f'print(scorer([text], {options})[0]["score"])',
        ]
    )


def _quantization(model: Model, dtype: str, stored_with: str | None) -> str:
    if stored_with in architectures.DEQUANTISERS:
        return f"{architectures.DEQUANTISERS[stored_with]}(dequantize=True)"
    if stored_with or model.quantization == "none":
        return ""
    if model.quantization == "int8":
        return "BitsAndBytesConfig(load_in_8bit=True)"
    return (
        f'BitsAndBytesConfig(\n    load_in_4bit=True, bnb_4bit_quant_type="{model.quantization}", '
        f"bnb_4bit_use_double_quant={model.double_quant}, bnb_4bit_compute_dtype={dtype}\n)"
    )


def _question(template: str | None, row_format: str) -> list[str]:
    if template is None:
        return [f"question = {QUESTION if row_format != 'text' else 'The start of a text'!r}"]
    row = {name: f"Your {name}" for name in columns_in(template)}
    return [
        f"row = {row!r}",
        f"template = {template!r}",
        "jinja = jinja2.Environment(keep_trailing_newline=True, undefined=jinja2.ChainableUndefined)",
        "question = jinja.from_string(template).render({'row': row, **row})",
    ]


def _inputs(data: Data, usage: Usage) -> list[str]:
    if usage.messages is not None:
        return [
            f"messages = {_with_question(usage.messages)}",
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")'
            ".to(model.device)",
        ]
    prompt, bare = _prompt(data, usage, usage.opening or ""), usage.opening is not None
    return [f'inputs = tokenizer({prompt}{", add_special_tokens=False" * bare}, return_tensors="pt").to(model.device)']


def _prompt(data: Data, usage: Usage, opening: str) -> str:
    row = (
        {"instruction": QUESTION, "output": ""}
        if "alpaca" in usage.row_format
        else {"prompt": QUESTION, "completion": ""}
    )
    ((_, pair),) = RowParser(Data(train="unused", system=data.system)).examples([Row("", row)])
    assert isinstance(pair, Pair)
    return _with_question(opening + pair.prompt)


def _with_question(value: Any) -> str:
    """As Python, with the variable `question` where its stand-in is."""
    if isinstance(value, list):
        return f"[{', '.join(map(_with_question, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_with_question(item)}" for name, item in value.items()) + "}"
    before, found, after = value.rpartition(QUESTION)
    is_question = found and (not after or after.startswith("\n\n###"))
    return (
        " + ".join(filter(None, [before and repr(before), "question", after and repr(after)]))
        if is_question
        else repr(value)
    )
