"""Warnings about the data stay with the study, are shown with its result, and publish nothing of a row."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import sweeper
from sweeper.results import data_warnings
from sweeper.session.studies import open_for_run
from sweeper.spec import load_spec
from sweeper.store.database import Database, choose_url
from tests.support import hub_server, tiny
from tests.support.commands import SWEEPER, cli, cli_json, write_spec
from tests.support.wandb_server import offline_records

DROPPED = "data.train: 2 rows were dropped: they have no target"


def flawed_rows():
    """A file in cp1252, with two empty answers and a column that is not read. The warnings quote both secrets."""
    rows = [{"prompt": "Où est le café de Secretine? Déjà fermé, à côté de l'hôtel.", "completion": " là"}]
    rows += tiny.pairs(30) + [{"prompt": f"Say nothing {number}:", "completion": ""} for number in range(2)]
    rows[5]["Secretary Smith"] = "x"
    Path("rows.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "cp1252")
    return str(Path("rows.jsonl").absolute())


def opened_without_training(spec):
    open_for_run(load_spec(spec), Path.cwd(), Database(choose_url(None)), None, lambda line: None, purpose="submit")
    return sweeper.open_study("tiny")


@pytest.mark.integration
def test_they_are_shown_wherever_the_result_is_and_no_row_leaves_the_machine(models):
    spec = write_spec(tiny.spec_for(models("mistral"), flawed_rows(), wandb={"mode": "offline"}))
    ending = cli("run", spec).stdout.partition("Best: trial")[2]
    with hub_server.Server() as hub:
        variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_" + "x" * 34, "HF_HUB_DISABLE_XET": "1"}
        subprocess.run([*SWEEPER, "export", "tiny", "out", "--push-to-hub", "tiny"], env=variables, check=True)
    Path("rows.jsonl").unlink()
    shutil.rmtree("sweeps/tiny/tokens")
    cli("report", "tiny")
    local = [ending, cli("best", "tiny").stdout, "\n".join(cli_json("best", "tiny")["warnings"])]
    local += [Path("tiny.html").read_text(), sweeper.open_study("tiny")._repr_html_()]
    for text in local:
        assert DROPPED in text and "Secretine" in text and "Secretary Smith" in text
    assert DROPPED in cli("compare", "tiny", "tiny").stdout
    for card in (Path("out/README.md").read_text(), hub.files["README.md"].decode()):
        assert DROPPED in card and "encoding was guessed" in card and "1 rows have a column or key" in card
        assert "Secret" not in card and str(Path.cwd()) not in card
    published = list(offline_records("sweeps/tiny"))
    assert published and "Secret" not in str(published)


def test_each_variant_has_its_own_and_they_are_shown_before_there_is_a_winner(models):
    whole = tiny.write_jsonl("whole.jsonl", tiny.pairs(30))
    held_out = tiny.write_jsonl("eval.jsonl", [row | {"id": 1} for row in tiny.pairs(5, seed=1)])
    search = {"data.train": [whole, flawed_rows()]}
    spec = tiny.spec_for(models("mistral"), whole, search=search, data={"eval": held_out})
    del spec["data"]["train"]
    study = opened_without_training(spec)
    study.report("page.html")
    for page in (study._repr_html_(), Path("page.html").read_text()):
        assert page.count(DROPPED) == 1 and f"rows.jsonl: {DROPPED}" in page
        assert page.count("<li>data.eval: 5 rows") + page.count('"warning">data.eval: 5 rows') == 1
    record = study.record()
    cards = [data_warnings.public_lines(variant) for variant in record.variants]
    assert [f"{DROPPED}." in lines for lines in cards] == [False, True]


def test_a_warning_that_is_not_known_to_be_safe_is_only_counted_in_public(models):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(30))
    other = tiny.write_jsonl("other.jsonl", [row | {"Secret": 1} for row in tiny.pairs(5, seed=1)])
    model = {"chat_template_args": {"unused": True}, "chat_template": "chatml"}
    metrics = {"general": {"kind": "loss", "data": other}}
    record = opened_without_training(tiny.spec_for(models("mistral"), rows, model=model, metrics=metrics)).record()
    local = "\n".join(data_warnings.lines(record))
    assert "unused has no effect" in local and "metrics.general.data: 5 rows have the column Secret" in local
    public = "\n".join(data_warnings.public_lines(record.plain_variant))
    assert "metrics.general.data: 5 rows have a column" in public and "only sweeper best shows" in public
    assert "unused" not in public and "Secret" not in public
