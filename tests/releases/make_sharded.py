"""Has the installed release pause a trial under FSDP and one under ZeRO-3, and packs them for test_releases.py.

    PYTHONPATH=RELEASE_CHECKOUT python tests/releases/make_sharded.py tests/releases/format-N-sharded.tar.xz

The archive's `expected.json` has each study's trials, as that release went on to end them.

Run it on a CPU without AVX-512. With it, that release dequantises this narrow model wrongly.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import sweeper
from tests.support import tiny
from tests.support.commands import ROOT, SWEEPER, background, cli_json, wait_for, write_spec

HOME = Path("/tmp/sweeper-release")  # the store holds absolute paths
STRATEGIES = ["fsdp", "zero3"]
CPU_FSDP = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support/cpu_fsdp")]),
    "SWEEPER_TEST_CPU_FSDP": "1",  # how format 1's release is told
}


def variables_for(strategy):
    return CPU_FSDP if strategy == "fsdp" else {}


def run_until_paused(strategy):
    train = {"lora_r": 2, "epochs": 8}
    resources = tiny.on_ranks(2, strategy=strategy)
    write_spec(tiny.spec_for("model", "pairs.jsonl", study=strategy, train=train, resources=resources), strategy)
    with background("run", f"{strategy}.yaml", log=os.devnull, **variables_for(strategy)) as driver:
        wait_for(lambda: sweeper.open_study(strategy).trials()[0].progress > 0.3, seconds=600)
        driver.send_signal(signal.SIGINT)
        driver.wait(120)
    assert [trial["state"] for trial in cli_json("trials", strategy)] == ["paused"]


def main(archive):
    HOME.mkdir()
    os.chdir(HOME)
    tiny.build_model("mistral", Path("model"), hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    tiny.write_jsonl("pairs.jsonl", tiny.pairs(40))
    for strategy in STRATEGIES:
        run_until_paused(strategy)
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=lambda entry: None if entry.name.endswith(".log") else entry)
        for strategy in STRATEGIES:
            subprocess.run([*SWEEPER, "run", f"{strategy}.yaml"], env=os.environ | variables_for(strategy), check=True)
        expected = {strategy: cli_json("trials", strategy) for strategy in STRATEGIES}
        Path("expected.json").write_text(json.dumps(expected))
        packed.add("expected.json")
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
