"""The report, in a real browser."""

import contextlib
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import sweeper
from sweeper.protocol.history import HistoryPoint
from tests.support import tiny
from tests.support.commands import cli, script_spec

MARKUP = "</script><img src=x onerror=alert(1)><a href='http://127.0.0.1:9'>x</a>"


def find_chromium():
    if chromium := shutil.which("chromium"):
        return chromium
    if os.environ.get("CI"):
        pytest.fail("Chromium is not installed")
    pytest.skip("Chromium is not installed")


@contextlib.contextmanager
def opened(study):
    from playwright.sync_api import sync_playwright

    chromium = find_chromium()
    cli("report", study, "--output", "report.html")
    address = Path("report.html").absolute().as_uri()
    complaints = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("request", lambda request: request.url == address or complaints.append(request.url))
        page.goto(address)
        assert page.locator(".chart .plot-container").count() == page.locator(".chart").count()
        yield page
        browser.close()
    assert complaints == []


def column(page, number):
    return page.locator(f"#trials tbody td:nth-child({number})").all_inner_texts()


@pytest.mark.integration
def test_a_real_study_shows_its_verdict_first_and_every_chart(models):
    search = {"learning_rate": {"low": 1e-4, "high": 2e-2, "log": True}, "lora_r": [2, 4, 8]}
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(60))
    study = sweeper.run(
        tiny.spec_for(models("mistral"), rows, search=search, sweep={"pruner": "auto", "select": "best"})
    )
    best = study.best()
    assert len(study.trials()) == 24 and sum(trial.progress for trial in study.trials()) < 14
    with opened("tiny") as page:
        assert page.locator("h2").first.inner_text().startswith(f"Trial {best.number} wins: eval_loss {best.value:.4f}")
        assert "95% interval" in page.locator("#verdict").inner_text() and page.locator(".chart").count() == 6
        page.get_by_role("button", name="learning_rate").click()
        order = sorted(study.trials(), key=lambda trial: trial.params["learning_rate"])
        assert list(map(float, column(page, 5))) == [trial.params["learning_rate"] for trial in order]


@pytest.mark.parametrize("count", [1, pytest.param(300, marks=pytest.mark.integration)])
def test_any_number_of_trials_is_shown_and_users_text_stays_text(count):
    search = {"x": {"low": 0.0, "high": 1.0}, "<b>kind</b>": [MARKUP, None]}
    study = sweeper.run(script_spec(search=search, sweep={"trials": 1, "start_from": [{"<b>kind</b>": MARKUP}]}))
    rng = random.Random(0)
    with study.store.change() as change:
        first = change.trial(0)
        for number in range(1, count):
            x = rng.random()
            trial = change.add({"x": x, "<b>kind</b>": rng.choice([MARKUP, None])})
            trial.history = [HistoryPoint(at, {"eval_loss": 1 + x + 1 / at}) for at in (0.5, 1.0)]
            trial.spans = [replace(span, start=span.start + number, end=span.end + number) for span in first.spans]
            trial.selected_at = 1.0
            if number % 50:
                trial.state = "complete"
                trial.value = 2 + x
            else:
                trial.state = "failed"
                trial.error = MARKUP
            change.save(trial)
    with opened("demo") as page:
        assert len(column(page, 1)) == count and MARKUP in column(page, 6)
        assert page.locator("img, a, b").count() == 0 and "<b>kind</b>" in page.locator(".xtitle").all_text_contents()
