"""Rows in memory, a real Jupyter kernel, and optuna-dashboard in a real browser."""

import socket
import sys
import tempfile
from pathlib import Path

import pytest

import sweeper
from sweeper.api.data import prepare_data
from tests.results.test_report import MARKUP, find_chromium
from tests.support import tiny
from tests.support.commands import GATED, background, cli, script_spec, wait_for, workers


def test_rows_in_memory_give_the_tokens_that_their_file_does(models):
    import datasets
    import numpy as np
    import pandas

    rows = [*tiny.pairs(20), {"prompt": "Code: ", "completion": "007"}]
    expected = prepare_data(tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", rows))).digest()
    frame = pandas.DataFrame(rows).assign(system=np.nan)
    for given in (rows, frame, datasets.Dataset.from_list(rows), [frame[:5], rows[5:]]):
        assert prepare_data(tiny.spec_for(models("mistral"), given)).digest() == expected
    assert prepare_data(tiny.spec_for(models("mistral"), "other"), {"data.train": frame}).digest() == expected
    labelled = datasets.Dataset.from_list(tiny.labelled(9)).class_encode_column("label")
    spec = tiny.spec_for(models("bert"), labelled, train={"objective": "classification"})
    assert prepare_data(spec).split("train").label_names == ["cat", "fox", "owl"]
    with pytest.raises(sweeper.InputError, match="one of its splits: train"):
        prepare_data(tiny.spec_for(models("mistral"), datasets.DatasetDict(train=labelled)))


def test_a_study_is_a_dataframe_an_optuna_study_and_a_table_of_text():
    study = sweeper.run(script_spec(search={"x": [0.1, 0.3], "note": [MARKUP]}))
    frame = study.to_dataframe()
    assert frame.sort_values("value")["params.x"].tolist() == [0.3, 0.1] and study.to_optuna().best_params["x"] == 0.3
    assert "<img" not in study._repr_html_() and study._repr_html_().count("<tr>") == 3
    assert "share no eval set" in cli("compare", "demo", "demo").stdout


@pytest.mark.integration
def test_a_kernel_sweeps_a_dataframe_goes_on_after_an_interrupt_and_scores_a_final_model(models):
    from jupyter_client import KernelManager

    spec = tiny.spec_for(models("mistral"), None, search={"lora_r": [2, 4]}, train={"epochs": 8})
    with tempfile.TemporaryDirectory() as sockets:
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        manager.kernel_spec.argv[0] = sys.executable
        manager.start_kernel()
        client = manager.blocking_client()
        heard = []

        def run(code, interrupt_at=None):
            def hear(message):
                nonlocal interrupt_at
                heard.append(message)
                if interrupt_at and interrupt_at(message["content"].get("data", {}).get("text/plain", "")):
                    interrupt_at = manager.interrupt_kernel()

            heard.clear()
            return client.execute_interactive(code, output_hook=hear, timeout=180)["content"]

        try:
            client.start_channels()
            client.wait_for_ready(60)
            run(f"import pandas, sweeper\nspec = {spec}\nspec['data']['train'] = pandas.DataFrame({tiny.pairs(42)})")
            stopped = run("sweeper.run(spec)", lambda table: "untuned" in table and "cpu:0" in table)
            assert stopped["ename"] == "Interrupted" and len(stopped["traceback"]) == 1 and not workers()
            assert sweeper.open_study("tiny").status()["state"] == "paused"
            later = f"pandas.DataFrame({tiny.pairs(3, seed=1)})"
            shipped = f"sweeper.final('tiny', 'model')['examples'], sweeper.evaluate('model', data={later})['examples']"
            assert run(f"study = sweeper.run(spec)\nassert ({shipped}) == (42, 3)\nstudy")["status"] == "ok"
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    kinds = [message["msg_type"] for message in heard]
    assert kinds.count("display_data") == 2 and "update_display_data" in kinds
    assert "Trial 1 complete" in "".join(message["content"].get("text", "") for message in heard)
    assert "<td>winner</td>" in heard[kinds.index("execute_result")]["content"]["data"]["text/html"]


@pytest.mark.integration
def test_the_dashboard_shows_a_running_trials_curve():
    from playwright.sync_api import sync_playwright

    chromium = find_chromium()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    spec = script_spec(f"sweeper.report_metrics(0.25, eval_loss=7)\n{GATED}", search={"x": [0.5]})

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with background("run", spec) as driver:
        wait_for(
            lambda: Path("sweeps/demo/trials/0").exists() and len(sweeper.open_study("demo").trial(0).history) == 2
        )
        with background("dashboard", "demo", "--port", str(port)), sync_playwright() as playwright:
            wait_for(listens)
            rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            page = playwright.chromium.launch(executable_path=chromium, args=[rules]).new_page()
            page.goto(f"http://127.0.0.1:{port}/dashboard/studies/{sweeper.open_study('demo').record().optuna_id}")
            curve = page.wait_for_function("document.getElementById('graph-intermediate-values')?.data?.[0]?.y")
            assert curve.json_value() == [7, 1.5] and sweeper.open_study("demo").trial(0).state == "running"
            assert "Choose another with --port" in cli("dashboard", "demo", "--port", port, code=2).stderr
        Path("go").touch()
        assert driver.wait(30) == 0
