"""Has the installed release run half of a 24-trial study under its default search, and packs it for test_releases.py.

PYTHONPATH=RELEASE_CHECKOUT python tests/releases/make_half_done.py tests/releases/format-N-half-done.tar.xz
"""

import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

from tests.support.commands import BOWL, background, script_spec, trials, wait_for

HOME = Path("/tmp/sweeper-release")  # the store holds absolute paths
WAITS = """
while "trials/12/" in os.environ["SWEEPER_ATTEMPT"] and Path("hold").exists():
    time.sleep(0.02)
"""


def main(archive):
    HOME.mkdir()
    os.chdir(HOME)
    Path("hold").touch()
    spec = script_spec(
        WAITS + BOWL, "half-done", command=["python", "half-done.py"], sweep={"trials": 24, "pruner": "auto"}
    )
    with background("run", spec, log=os.devnull) as driver:
        wait_for(lambda: trials("half-done")[12])
        driver.send_signal(signal.SIGINT)
        driver.wait(60)
    Path("hold").unlink()
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=lambda entry: None if entry.name.endswith(".log") else entry)
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
