"""Time and peak memory of preparing data, and of a second run that finds it cached.

python benchmarks/data.py ROWS.csv
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(folder: Path) -> tuple[float, float]:
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "sweeper", "data", "a.yaml"], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("sweeper data failed")
    return time.monotonic() - began, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="two columns, a prompt and a completion; repeated to size")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    with options.csv.open(encoding="utf-8") as file:
        pairs = list(csv.reader(file))[1:]
    for count in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            with (folder / "rows.jsonl").open("w") as file:
                for number, (prompt, completion) in zip(range(count), itertools.cycle(pairs)):
                    print(json.dumps({"prompt": f"{number} {prompt}\n", "completion": completion}), file=file)
            (folder / "a.yaml").write_text(
                json.dumps({"model": {"name": options.model}, "data": {"train": "rows.jsonl", "format": "bare"}})
            )
            first, peak = timed(folder)
            second, _ = timed(folder)
            print(f"{count:>9,} rows: {first:.0f} s, peak {peak:.0f} MiB; cached {second:.1f} s", flush=True)


if __name__ == "__main__":
    main()
