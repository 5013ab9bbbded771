"""The manual's commands and example rows, as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sweeper
from tests.data.test_conversations import tokenised
from tests.support import llama_cpp, templates
from tests.support.commands import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)```\n", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def follow(page, shorter=None):
    """`shorter` maps the end of a line of the page's commands to more arguments for it."""
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{llama_cpp.FOLDER}/bin"}
    script = "trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\n" + "".join(blocks(page, "sh"))
    for line, arguments in (shorter or {}).items():
        script = script.replace(f"{line}\n", f"{line} {arguments}\n")
    return subprocess.check_output(["bash", "-euc", script], env=variables, text=True)


@pytest.mark.long
@pytest.mark.objectives
def test_the_second_page_goes_from_a_supervised_winner_to_a_merged_model_that_prefers_the_polite_answer():
    runs = ["sweeper run supervised.yaml", "sweeper run preferences.yaml"]
    said = follow("tutorial-preferences.md", dict.fromkeys(runs, "--trials 1"))
    second = sweeper.open_study("preferences")
    assert {row["untuned"] for row in second.samples()} == {"Wait."}
    assert set(second.best().params) == {"learning_rate", "beta"} and second.best().value > 0.9
    assert re.fullmatch(r"output +\| Order \d+ is on its way\.", said.splitlines()[-3])
    assert said.splitlines()[-1].startswith("Next: vllm serve ./model ")
    assert Path("model/model.safetensors").exists()


@pytest.mark.long
@pytest.mark.recipes
def test_the_tutorial_goes_from_a_csv_file_to_a_server_that_answers():
    shorter = {
        "--set train.epochs=1": "--trials 2 --set sweep.generation.max_new_tokens=12",
        "--top 2 --seeds 2": "--top 1",
    }
    said = follow("tutorial.md", shorter)
    assert "before merging" in said and "new seeds" in said and "wins" in Path("report.html").read_text()
    answer = said.splitlines()[-1]
    assert answer == "Order 207 is on its way." and (ROOT / "docs/tutorial.md").read_text().endswith(f"{answer}\n```\n")


@pytest.mark.objectives
def test_the_grpo_page_runs_to_its_export_on_a_tiny_model(talker):
    tiny = f"--set model.name={talker} --set model.chat_template=chatml --set data.max_train_examples=8"
    tiny += " --set sweep.generation.max_examples=8"
    said = follow("tutorial-rewards.md", dict.fromkeys(["sweeper data sweep.yaml", "sweeper run sweep.yaml"], tiny))
    assert "is not trained on" in said and re.search(r"reward (\S+) before merging, \1 after", said)
    assert set(sweeper.open_study("sums").best().metrics) == {"solved", "brief", "reward"}
    assert "share of groups with no signal" in Path("report.html").read_text()


def test_the_example_rows_are_read_whole():
    found = []
    for line in "".join(blocks("data.md", "json") + blocks("chats.md", "json")).splitlines():
        found += templates.targets(tokenised("qwen2_5", [json.loads(line)]))
        assert "not read" not in tokenised.notes
    call = '<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo"}}\n</tool_call>'
    chats = ["At ten.", "Nine.", "<think>\n18 / 2 = 9.\n</think>\n\nNine.", *[call, "A little."] * 2, "Nine.", "Nine."]
    answers = ["At ten.", "Gute Nacht.", *chats]
    assert found == ["The night bus leaves at ten.</s>", *(f"{text}<|im_end|>" for text in answers)]
