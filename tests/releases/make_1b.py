"""Has release 6199cb7 write a store and its study folders, and packs them for test_releases.py.

    PYTHONPATH=RELEASE_CHECKOUT python tests/releases/make_1b.py tests/releases/format-1b.tar.xz

Every study relies on defaults that have changed since. The archive's `expected.json` is what that release said of each
study, and how it ended those that are half done.

Run it on a CPU without AVX-512. With it, that release dequantises this narrow model wrongly.
"""

import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import sweeper
from tests.support import tiny
from tests.support.commands import background, cli_json, wait_for, write_spec

HOME = Path("/tmp/sweeper-release")  # the store holds absolute paths
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"
SHARED = {
    "model": {"name": "model", "dtype": "fp32"},
    "train": {"lora_r": 2, "batch_size": 7},
    "resources": {"devices": "cpu"},
    "wandb": {"mode": "disabled"},
}
STUDIES = {
    # The glob takes in the eval file, and one answer is cut.
    "finished": {
        "data": {"train": "rows/*.jsonl", "eval": "rows/asked.jsonl", "test": "later.jsonl"},
        "search": {"learning_rate": [5e-3, 1e-2]},
        "metrics": {"token_f1": {}, "general": {"kind": "loss", "data": "general.jsonl"}},
        "sweep": {"pruner": "none", "evaluate_at": [1.0]},
    },
    "variants": {
        "data": {"train": "pairs.jsonl"},
        "train": {"lora_r": 2, "batch_size": 7, "epochs": 8},
        "search": {"model.quantization": ["nf4", "none"], "learning_rate": {"low": 1e-4, "high": 1e-1, "log": True}},
        "sweep": {"budget": 6, "generation": {"samples": 0}},
    },
    "preferences": {
        "data": {"train": "preferences.jsonl"},
        "train": {"objective": "dpo", "lora_r": 2, "batch_size": 7, "epochs": 30},
        "sweep": {"generation": {"samples": 0}},
    },
}
HALF_DONE = {
    "variants": lambda trials: any(trial.parked for trial in trials),
    "preferences": lambda trials: trials[0].progress > 0.1,
}


def write_inputs():
    tiny.build_model("mistral", Path("model"), hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    rows = tiny.pairs(60)
    Path("rows").mkdir()
    tiny.write_jsonl("rows/all.jsonl", [*rows[:40], {"prompt": "Say it often:", "completion": " owl" * 1100}])
    tiny.write_jsonl("rows/asked.jsonl", rows[36:48])
    tiny.write_jsonl("later.jsonl", rows[48:])
    tiny.write_jsonl("general.jsonl", [{"instruction": row["prompt"], "output": "fox"} for row in rows[:6]])
    tiny.write_jsonl("pairs.jsonl", rows)
    tiny.write_jsonl("preferences.jsonl", tiny.preferences(40))
    for name, sections in STUDIES.items():
        write_spec(SHARED | sections, name)


def said_of(name):
    said = {"trials": cli_json("trials", name)}
    if any(trial["state"] == "complete" for trial in said["trials"]):
        said["best"] = cli_json("best", name)
    return said


def run_until(name, is_far_enough):
    with background("run", f"{name}.yaml", log=os.devnull) as driver:
        wait_for(lambda: is_far_enough(sweeper.open_study(name).trials()), 300)
        driver.send_signal(signal.SIGINT)
        driver.wait(60)
    assert sweeper.open_study(name).status()["state"] == "paused"


def main(archive):
    HOME.mkdir()
    os.chdir(HOME)
    write_inputs()
    sweeper.run("finished.yaml")
    for name, is_far_enough in HALF_DONE.items():
        run_until(name, is_far_enough)
    expected = {name: said_of(name) for name in STUDIES}
    assert any(trial["parked"] for trial in expected["variants"]["trials"])
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=lambda entry: None if entry.name.endswith(".log") else entry)
        for name in HALF_DONE:
            sweeper.run(f"{name}.yaml")
        Path("expected.json").write_text(
            json.dumps(expected | {"resumed": {name: said_of(name) for name in HALF_DONE}})
        )
        packed.add("expected.json")
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
