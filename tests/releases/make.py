"""Has the installed release write a store and three study folders, and packs them for test_releases.py.

    PYTHONPATH=RELEASE_CHECKOUT python tests/releases/make.py tests/releases/format-N.tar.xz

The archive's `expected.json` is what that release said of each study, and how it ended the paused one.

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


def chats():
    """Every row flags its first answer, in a way that format 1 did not read."""
    for row in tiny.pairs(40):
        turns = [("user", row["prompt"]), ("assistant", "owl"), ("user", "Again."), ("assistant", row["completion"])]
        messages = [{"role": role, "content": content} for role, content in turns]
        messages[1]["train"] = False
        yield {"messages": messages}


def write_specs():
    tiny.build_model("mistral", Path("model"), hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    tiny.write_jsonl("pairs.jsonl", tiny.pairs(40))
    tiny.write_jsonl("chats.jsonl", chats())
    shared = {"search": {"learning_rate": [5e-3, 1e-2]}, "train": {"lora_r": 2}}
    own = {
        "finished": {"data": {"train": "chats.jsonl"}},
        "confirmed": {"data": {"test": 0.2}},
        "paused": {"data": {"train": "chats.jsonl"}, "train": {"lora_r": 2, "epochs": 60}},
    }
    for name, sections in own.items():
        write_spec(tiny.spec_for("model", "pairs.jsonl", study=name, **shared | sections), name)


def said_of(name):
    return {"trials": cli_json("trials", name), "best": cli_json("best", name)}


def main(archive):
    HOME.mkdir()
    os.chdir(HOME)
    write_specs()
    sweeper.run("finished.yaml")
    sweeper.run("confirmed.yaml")
    sweeper.confirm("confirmed.yaml", top=2, seeds=2)
    with background("run", "paused.yaml", log=os.devnull) as driver:
        wait_for(lambda: sweeper.open_study("paused").trials()[1].progress > 0.1)
        driver.send_signal(signal.SIGINT)
        driver.wait(60)
    expected = {name: said_of(name) for name in ("finished", "confirmed", "paused")}
    assert [trial["state"] for trial in expected["paused"]["trials"]] == ["complete", "paused"]
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=lambda entry: None if entry.name.endswith(".log") else entry)
        sweeper.resume("paused")
        Path("expected.json").write_text(json.dumps(expected | {"resumed": said_of("paused")}))
        packed.add("expected.json")
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
