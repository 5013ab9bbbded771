"""The `model` section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue

from sweeper.spec.values import Section, Text, Texts


def _template_values(values: dict[str, Any]) -> dict[str, Any]:
    for name in values:
        if not name.isidentifier() or name in ("messages", "add_generation_prompt"):
            raise ValueError(f"cannot set {name}")
    return values


class Model(Section):
    name: Text
    """The base model: a Hugging Face Hub id or a folder. Whether it is causal or an encoder-decoder is detected."""
    revision: Text | None = None
    """Branch, tag or commit. The commit is pinned when the study is created."""
    adapter: Text | None = None
    """A LoRA folder or Hub id to [go on from](objectives.md#going-on-from-an-adapter). One given as `name` means
    the same."""
    quantization: Literal["auto", "nf4", "fp4", "int8", "none"] = "auto"
    """How the base model is quantised: to 4 bits as in QLoRA, to 8 bits, or not at all. `auto` is `nf4` for LoRA and
    `none` for full fine-tuning. A checkpoint that is already quantised overrules it."""
    double_quant: bool = True
    """Double quantisation: the 4-bit scales are quantised too."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The precision. `auto` is `bf16` where the device has it, else `fp16` on a GPU (never for T5 or Gemma 3), else
    `fp32`."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """The attention implementation. `auto` is the model's default, usually `sdpa`; or `eager` for a bf16
    encoder-decoder on the CPU."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    pad_token: Text | None = None
    """The padding token, from the vocabulary or `added_tokens`. Defaults to the tokenizer's, else to EOS."""
    added_tokens: Texts = Field(default=[])
    """New tokens, or untrained ones of the vocabulary. Their embeddings are trained and saved."""
    chat_template: Text | None = None
    """A name such as `chatml`, Jinja text or a file. Defaults to the tokenizer's, else to a plain one."""
    chat_template_args: Annotated[dict[str, JsonValue], AfterValidator(_template_values)] = Field(default={})
    """Values for the template, such as `{enable_thinking: false}`."""
