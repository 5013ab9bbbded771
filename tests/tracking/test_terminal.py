"""The live table."""

import os
import pty
import subprocess
from pathlib import Path

from tests.support.commands import GATED, SWEEPER, cli, script_spec, states


def test_a_terminal_gets_a_live_table_and_a_pipe_gets_plain_lines():
    body = GATED.replace('not Path("go")', 'x > 1 and not Path("go")')
    spec = script_spec(body, search={"x": [1, 2, 3]}, sweep={"start_from": [{"x": 1}]})
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ours, theirs = pty.openpty()
    seen = b""
    with subprocess.Popen([*SWEEPER, "run", spec], stdout=theirs, env=variables) as driver:
        os.close(theirs)
        while not all(words in seen for words in (b"50%", b"1 of 3 trials done, best 1.0000 (trial 0), about")):
            seen += os.read(ours, 4096)
        os.close(ours)  # losing the terminal loses nothing
        Path("go").touch()
        driver.wait(60)
    assert states() == ["complete"] * 3
    plain = cli("run", script_spec(name="piped")).stdout
    assert "Trial 0 at 50%: eval_loss" in plain and "\x1b" not in plain
