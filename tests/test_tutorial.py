"""Runs the tutorial's commands as they are written, with a tiny model in place of the real one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT


@pytest.mark.recipes
def test_the_tutorial_goes_from_a_csv_file_to_a_merged_model(models):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    script = "".join(blocks).replace("HuggingFaceTB/SmolLM2-135M-Instruct", models("mistral"))
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    said = subprocess.check_output(["bash", "-euc", script], env=variables, text=True)
    assert "before merging" in said and "new seeds" in said
    assert Path("model/model.safetensors").exists() and "wins" in Path("report.html").read_text()
