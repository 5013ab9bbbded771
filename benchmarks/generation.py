"""Times sweeper's generation against transformers' `generate`, on the same model and the same distinct prompts.

    python benchmarks/generation.py e2e_dev.csv

The model is first tuned for a few steps, so that its answers end, at different lengths, as they do in a study.
`generate` gets its prompts sorted by length, which is its best case.
"""

import argparse
import csv
import functools
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import sweeper
from sweeper.data.prepared import Prepared
from sweeper.training.batching.collator import Collator
from sweeper.training.evaluation.generation import AnswerDecoder, Generator, batch_size_for
from sweeper.training.ranks import Ranks


def tuned(options: argparse.Namespace, folder: Path) -> Prepared:
    """Leaves the model in `folder/model`."""
    data = {"train": str(options.csv), "columns": {"prompt": "mr", "completion": "ref"}, "format": "chat"}
    spec = {
        "study": "generation",
        "output_dir": str(folder),
        "model": {"name": options.model, "quantization": "none"},
        "data": data | {"test": None, "max_train_examples": 96, "max_eval_examples": 8},
        "train": {"batch_size": 8, "learning_rate": 2e-3},
        "sweep": {"evaluate_at": [1], "generation": {"samples": 0}},
        "wandb": {"mode": "disabled"},
    }
    study = sweeper.run(spec, quiet=True)
    sweeper.export(study, folder / "model", merge=True)
    return Prepared(study.record().folder.data / study.record().plain_variant.data)


def plain(model, tokenizer, prompts: list[list[int]], most: int, size: int) -> list[list[int]]:
    answers = []
    for start in range(0, len(prompts), size):
        inputs = tokenizer.pad({"input_ids": prompts[start : start + size]}, padding_side="left", return_tensors="pt")
        made = model.generate(**inputs.to(model.device), max_new_tokens=most, do_sample=False)
        answers += made[:, inputs["input_ids"].shape[1] :].tolist()
    return answers


def ours(model, decoder: AnswerDecoder, prompts: list[list[int]], most: int) -> list[list[int]]:
    collator = Collator(decoder.tokenizer.pad_token_id, model.device)
    batch_size = batch_size_for(model, model.config.hidden_size, len(prompts[-1]) + most, spare_bytes=8 * 2**30)
    generator = Generator(collator, Ranks(model.device.type, 1), decoder, most, batch_size)
    answers = generator.rank_answers(model, list(map(np.array, prompts)))
    return [answers[index] for index in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 16, 32, 64])
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch, options.csv.open(encoding="utf-8") as file, torch.no_grad():
        prepared = tuned(options, Path(scratch))
        path = f"{scratch}/model"
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, device_map=device).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        decoder = AnswerDecoder.of(prepared, tokenizer)
        asked = random.Random(0).sample(sorted({row["mr"] for row in csv.DictReader(file)}), options.prompts)
        chats = [[{"role": "user", "content": text}] for text in asked]
        prompts = sorted(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], key=len)
        runs = {"sweeper": functools.partial(ours, model, decoder, prompts, options.max_new_tokens)}
        for size in options.sizes:
            runs[f"generate, {size}"] = functools.partial(
                plain, model, tokenizer, prompts, options.max_new_tokens, size
            )
        plain(model, tokenizer, prompts, 2, len(prompts))  # warms up
        first = None
        for name, run in runs.items():
            began = time.monotonic()
            texts = list(map(decoder.text, run()))
            seconds = time.monotonic() - began
            first = first or (seconds, texts)
            same = sum(map(str.__eq__, texts, first[1]))
            print(f"{name:<13} {seconds:6.1f} s  {seconds / first[0]:5.2f}x  {same} answers as sweeper's", flush=True)


if __name__ == "__main__":
    main()
