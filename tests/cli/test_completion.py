"""Shell completion."""

import os
import subprocess
import sys
from pathlib import Path

import sweeper
from tests.support.commands import script_spec


def test_bash_completes_commands_and_study_names():
    sweeper.run(script_spec(sweep={"trials": 1}))
    ask = 'COMP_WORDS=(sweeper {}); COMP_CWORD={}; _sweeper_completion sweeper; echo "${{COMPREPLY[@]}}"; COMPREPLY=()'
    script = "; ".join(['eval "$(sweeper completion bash)"', ask.format("conf", 1), ask.format("best de", 2)])
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=variables, text=True).split() == ["confirm", "demo"]
