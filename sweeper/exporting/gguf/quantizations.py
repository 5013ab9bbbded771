"""Lists the types in which a GGUF file can be written. Those that need an importance matrix are left out."""

from sweeper.errors import InputError, suggest

DEFAULT = "q8_0"
NARROWEST_FIRST = (
    "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "q4_0", "iq4_nl", "q4_k_s", "q4_k_m", "q4_1", "q5_0", "q5_k_s",
    "q5_k_m", "q5_1", "q6_k", "q8_0", "bf16", "f16", "f32",
)  # fmt: skip
OF_DTYPE = {"bf16": "bf16", "fp16": "f16", "fp32": "f32"}  # the type that holds a model's weights exactly


def checked(name: str | None) -> str:
    quantization = (name or DEFAULT).lower()
    if quantization not in NARROWEST_FIRST:
        raise InputError(
            f"--quantize {name} is not a type that sweeper writes. {suggest(quantization, NARROWEST_FIRST)}"
        )
    return quantization


def wider(quantization: str, dtype: str) -> list[str]:
    """Returns up to two types that are worth trying next, for weights of that dtype."""
    place = NARROWEST_FIRST.index(quantization)
    steps = dict.fromkeys(["q6_k", "q8_0", OF_DTYPE[dtype], "f32"])
    return [step for step in steps if NARROWEST_FIRST.index(step) > place][:2]
