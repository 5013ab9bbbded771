"""The manual's example runs as it is printed, its index lists every page, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import sweeper
from tests.support.commands import ROOT

FENCED = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def relative_links(text):
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", text)


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_example_script_gives_a_winner_whose_saved_weights_have_its_score():
    page = (ROOT / "docs/scripts.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        Path(name).write_text(text, encoding="utf-8")

    overrides = ["wandb.mode=disabled", "resources.devices=cpu"]
    study = sweeper.run("classifier.yaml", trials=3, overrides=overrides, quiet=True)

    winner = study.best()
    assert winner.state == "complete"
    assert {trial.state for trial in study.trials()} <= {"complete", "pruned"}
    assert winner.value < np.log(4)  # the loss of guessing among four classes
    saved = np.load(Path(winner.weights, "weights.npy"))
    assert runpy.run_path("train.py")["evaluate"](saved)["eval_loss"] == pytest.approx(winner.value)


def test_every_relative_link_and_anchor_resolves():
    links = []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]:
        links += [(page, link) for link in relative_links(prose(page))]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


def test_every_path_on_the_development_page_exists():
    paths = re.findall(r"`(\w+/[\w/.]*)`", prose(ROOT / "docs/development.md"))
    assert paths
    assert [path for path in paths if not ((ROOT / "sweeper" / path).exists() or (ROOT / path).exists())] == []


def test_the_readmes_index_lists_every_page_once():
    _, index = prose(ROOT / "README.md").split("\n## Manual\n")
    expected = ["CHANGELOG.md", *(f"docs/{page.name}" for page in PAGES)]
    assert sorted(relative_links(index)) == sorted(expected)
