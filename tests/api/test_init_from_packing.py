"""A config that packs becomes a first trial with as many examples in a step."""

import json
import math
import random
from pathlib import Path

import datasets
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from sweeper.api.data import prepare_data
from tests.support import tiny
from tests.support.importing import (
    AXOLOTL,
    FACTORY,
    Converted,
    describe,
    start_offline,
)

TEMPLATE = "{% for turn in messages %}{{ turn.content }} {% if turn.role == 'assistant' %}</s>{% endif %}{% endfor %}"


@pytest.fixture(autouse=True)
def a_model_with_a_token_for_each_word(in_scratch_folder, monkeypatch):
    start_offline(monkeypatch)
    Path("base").mkdir()
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "word": 2}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("base/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": TEMPLATE}
    Path("base/tokenizer_config.json").write_text(json.dumps(settings))
    Path("base/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 3}))


def write_rows(file, lengths):
    """Writes rows whose examples have these lengths with their EOS, as a text or as a prompt and an answer."""
    rows = []
    for number, length in enumerate(lengths):
        answer = " ".join(["word"] * (length - 2))
        rows.append({"text": f"{file}{number} {answer}", "asked": f"{file}{number}", "answer": answer})
    return tiny.write_jsonl(file, rows)


def axolotl(lengths, **more):
    rows = [{"path": write_rows("rows.jsonl", lengths), "type": "completion"}]
    held = [{"path": write_rows("held.jsonl", [10]), "type": "completion"}]
    config = AXOLOTL | {"base_model": "./base", "datasets": rows, "test_datasets": held, "sample_packing": True}
    return config | {"sequence_len": 100, "micro_batch_size": 2, "gradient_accumulation_steps": 3} | more


@pytest.mark.parametrize(
    ("length", "more", "batch_size"),
    [
        (40, {}, 12 * 2),
        (40, {"flash_attention": True}, 6 * 5),
        (40, {"attn_implementation": "flash_attention_2"}, 6 * 5),
        (40, {"flash_attention": True, "multipack_real_batches": True}, 12 * 2),
        (10, {"sample_packing_bin_size": 4}, 12 * 4),
        (10, {"sample_packing_group_size": 5}, 12 * 5),
        (10, {"sample_packing_sequentially": True, "sample_packing_bin_size": 4}, 12 * 10),
    ],
)
def test_axolotls_packed_step_keeps_its_examples_and_its_warm_up(length, more, batch_size):
    made = Converted(axolotl([length] * 240, num_epochs=4, warmup_steps=3, **more), "--gpus", 2)
    assert (made.first.batch_size, made.lost) == (batch_size, set())
    assert made.spec.search["batch_size"] == [batch_size // 2, batch_size, batch_size * 2]
    assert math.ceil(round(made.first.warmup_ratio * 4 * 240 / batch_size, 9)) == 3
    assert f"batch_size was {batch_size}: " in made.said


def test_short_examples_fill_the_room_that_long_ones_leave():
    """Each of the 200 long examples needs its own sequence, and has room for three short ones."""
    made = Converted(axolotl([70] * 200 + [10] * 200), "--gpus", 1)
    assert made.first.batch_size == 6 * 2


@pytest.mark.parametrize(
    ("more", "batch_size"),
    [
        ({"packing": True, "cutoff_len": 101}, 12 * 2),
        ({"neat_packing": True, "cutoff_len": 100}, 12 * 4 // 3),  # 99 tokens hold 60, or twice 40.
        ({"packing": True, "cutoff_len": 101, "preprocessing_batch_size": 60}, 12 * 4 // 3),
        ({"stage": "pt", "cutoff_len": 125}, 12 * 125 // 50),
        ({"cutoff_len": 101}, 12),
    ],
)
def test_llama_factorys_packed_step_keeps_its_examples(more, batch_size):
    write_rows("data/rows.jsonl", [60] * 60 + [40] * 60)
    write_rows("data/held.jsonl", [10])
    columns = {"prompt": "text"} if "stage" in more else {"prompt": "asked", "response": "answer"}
    describe(mine={"file_name": "rows.jsonl", "columns": columns}, held={"file_name": "held.jsonl", "columns": columns})
    config = FACTORY | {"model_name_or_path": "./base", "eval_dataset": "held", "per_device_train_batch_size": 12}
    made = Converted(config | more)
    assert (made.first.batch_size, made.lost) == (batch_size, set())


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_trls_packed_step_holds_what_its_own_packer_puts_there(strategy):
    from trl import pack_dataset

    rng = random.Random(0)
    rows = [{"path": "json", "data_files": write_rows("rows.jsonl", [rng.randint(5, 45) for _ in range(1500)])}]
    config = {"model_name_or_path": "./base", "datasets": rows, "max_length": 50, "per_device_train_batch_size": 100}
    made = Converted(config | {"packing": True, "packing_strategy": strategy})
    examples = list(prepare_data(made.path).split("train").labelled(encoder_decoder=False))
    packed = pack_dataset(datasets.Dataset.from_list(examples), 50, strategy)
    # Wrapped packing ends each thousand rows with a short sequence.
    rounding = 1 if strategy == "wrapped" else 0.5
    assert made.first.batch_size == pytest.approx(100 * len(examples) / len(packed), abs=rounding)
    assert (made.data.too_long, made.lost) == ("truncate" if strategy == "bfd" else "split", set())


def test_data_that_cannot_be_tokenised_leaves_the_batch_and_says_why():
    made = Converted(axolotl([40] * 20, base_model="acme/base"), "--gpus", 1)
    assert (made.first.batch_size, made.lost) == (6, {"sample_packing"})
    assert "Run init again" in made.said and "Cannot get the model acme/base" in made.said
