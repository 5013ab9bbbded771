"""Times sweeper's generation against transformers', on the same model and the same distinct prompts.

    python benchmarks/generation.py gsm8k_test.jsonl

The model answers word problems, at very different lengths. With a low --max-new-tokens, all are equally long.
"""

import argparse
import functools
import json
import operator
import os
import random
import statistics
import time
from pathlib import Path

import answering
import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jsonl", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--sizes", type=int, nargs="*", default=[8, 16, 32], help="of the fixed batches")
    parser.add_argument("--continuous", action="store_true", help="also time transformers' continuous batching")
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    transformers.logging.set_verbosity_error()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, device_map=device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = random.Random(0).sample(options.jsonl.read_text(encoding="utf-8").splitlines(), options.prompts)
    chats = [[{"role": "user", "content": json.loads(row)["question"]}] for row in rows]
    prompts = sorted(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], key=len)
    task = (model, prompts, [tokenizer.eos_token_id], options.max_new_tokens)
    runs = {"sweeper": functools.partial(answering.by_sweeper, *task, spare_bytes=2 * 2**30)}
    for size in options.sizes:
        runs[f"generate, {size}"] = functools.partial(answering.by_fixed_batches, *task, size)
    if options.continuous:
        runs["generate_batch"] = functools.partial(answering.by_continuous_batching, *task)
    answering.by_fixed_batches(model, prompts[:4], [tokenizer.eos_token_id], most=2, size=4)  # warms up
    answers = {}
    seconds = {}
    for name, run in runs.items():
        began = time.monotonic()
        answers[name] = run()
        seconds[name] = time.monotonic() - began
        same = sum(map(operator.eq, answers[name], answers["sweeper"]))
        ratio = seconds[name] / seconds["sweeper"]
        print(f"{name:<15} {seconds[name]:6.1f} s  {ratio:5.2f}x  {same} answers as sweeper's", flush=True)
    lengths = list(map(len, answers["sweeper"]))
    print(f"The answers have {min(lengths)} to {max(lengths)} tokens, and {statistics.fmean(lengths):.0f} on average.")


if __name__ == "__main__":
    main()
