"""What gpu.py runs: random models and random examples, and the arithmetic that they need."""

import random
import time
from dataclasses import dataclass
from pathlib import Path

LORA_R = 16
LORA_ALPHA = 32
LEARNING_RATE = 1e-4
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
BOS = 1
EOS = 2


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


@dataclass(frozen=True)
class Example:
    prompt: list[int]  # begins with BOS
    completion: list[int]  # ends with EOS

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    def as_text(self) -> dict[str, str]:
        prompt, completion = (" ".join(f"w{token}" for token in ids) for ids in (self.prompt[1:], self.completion[:-1]))
        return {"prompt": prompt, "completion": " " + completion}


@dataclass(frozen=True)
class Workload:
    name: str  # also that of its model's folder
    shape: Shape
    shortest: int
    longest: int
    batch_size: int
    steps: int  # in an epoch, of which a trial has two
    trials: int = 1

    @property
    def learning_rates(self) -> list[float]:
        return [LEARNING_RATE * (1 + trial) for trial in range(self.trials)]

    def examples(self) -> list[Example]:
        """Returns examples of evenly spread lengths, longest first, of which the first half is the prompt.

        Random tokens give sweeper no common beginning to share.
        """
        rng = random.Random(0)
        count = self.batch_size * self.steps
        examples = []
        for index in range(count):
            length = self.longest - (self.longest - self.shortest) * index // (count - 1)
            ids = [BOS, *rng.choices(range(len(SPECIAL_TOKENS), self.shape.vocab_size), k=length - 2), EOS]
            examples.append(Example(ids[: length // 2], ids[length // 2 :]))
        return examples


@dataclass(frozen=True)
class Scale:
    device: str
    matrix_size: int
    trial: Workload
    sweep: Workload
    little_memory: str  # too little for the trial's dequantised weights
    prompts: int  # which the sweep's model answers
    most_new_tokens: int


MISTRAL_7B = Shape(32_000, 4096, 14_336, 32, 32, 8)
QWEN_HALF_B = Shape(151_936, 896, 4864, 24, 14, 2)
TINY_SHAPE = Shape(512, 64, 128, 2, 4, 2)
FULL = Scale(
    "cuda",
    matrix_size=8192,
    trial=Workload("7b", MISTRAL_7B, 100, 300, batch_size=16, steps=12),
    sweep=Workload("0.5b", QWEN_HALF_B, 100, 300, batch_size=16, steps=20, trials=8),
    little_memory="20GiB",
    prompts=512,
    most_new_tokens=192,
)
TINY = Scale(
    "cpu",
    matrix_size=256,
    trial=Workload("7b", TINY_SHAPE, 10, 30, batch_size=8, steps=3),
    sweep=Workload("0.5b", TINY_SHAPE, 10, 30, batch_size=8, steps=2, trials=8),
    little_memory="4GiB",
    prompts=32,
    most_new_tokens=24,
)


def build_model(shape: Shape, device: str, folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoModelForCausalLM, MistralConfig, PreTrainedTokenizerFast

    words = SPECIAL_TOKENS + [f"w{token}" for token in range(len(SPECIAL_TOKENS), shape.vocab_size)]
    core = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    config = MistralConfig(**vars(shape), sliding_window=None, bos_token_id=BOS, eos_token_id=EOS)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")


def matrix_rate(scale: Scale) -> float:
    """Returns the sustained bf16 FLOPs a second, on random values, since a card multiplies constant ones faster."""
    import torch

    left, right = torch.randn(2, scale.matrix_size, scale.matrix_size, dtype=torch.bfloat16, device=scale.device)

    def measure(seconds: float) -> float:
        began = time.monotonic()
        products = 0
        while time.monotonic() - began < seconds:
            for _ in range(20):
                product = left @ right
            product[0, 0].item()  # waits for the device
            products += 20
        return products * 2 * scale.matrix_size**3 / (time.monotonic() - began)

    measure(0.5)
    return measure(1.5)


def needed_flops(workload: Workload) -> int:
    """Returns one epoch's FLOPs. Padding, recomputation and logits that have no target are waste, and do not count."""
    shape = workload.shape
    hidden = shape.hidden_size
    inner = shape.intermediate_size
    keys = hidden // shape.num_attention_heads * shape.num_key_value_heads
    linears = 2 * [(hidden, hidden)] + 2 * [(hidden, keys)] + 3 * [(hidden, inner)]
    frozen = sum(inputs * outputs for inputs, outputs in linears)
    trained = sum(LORA_R * (inputs + outputs) for inputs, outputs in linears)
    total = 0
    for example in workload.examples():
        tokens = example.length - 1  # the last one predicts nothing
        # A weight costs 2 forwards, 2 for its input's gradient and, only if it is trained, 2 for its own.
        products = (4 * frozen + 6 * trained) * tokens
        attention = 6 * hidden * tokens**2  # two products forwards and four backwards, each over half of the square
        total += shape.num_hidden_layers * (products + attention)
        total += 4 * hidden * shape.vocab_size * len(example.completion)
    return total
