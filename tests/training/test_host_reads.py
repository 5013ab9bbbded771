"""Between two reports, a trial does nothing that would wait for a GPU."""

import json
from pathlib import Path

import pytest
from pytest import approx

import sweeper
from tests.support import in_ranks, objectives, reference, tiny
from tests.support.commands import events

TRAIN = {"batch_size": 4, "lora_dropout": 0.0}
SWEEP = {"evaluate_at": [1]}


def assert_no_reads(ranks=1):
    for rank in range(ranks):
        counts = json.loads(Path(f"sweeps/tiny/trials/0/attempt-1/reads-{rank}.json").read_text())
        assert counts["between_reports"] == []
        assert (counts["steps"], counts["reports"]) == (8, 4)  # after 1, 2 and 4 more steps, and at the end
        assert counts["in_reports"] >= counts["steps"]  # so the counter does see a read


def test_two_ranks_read_nothing_between_reports_and_still_report_every_step(models, monkeypatch):
    in_ranks.install(monkeypatch, "host_reads")
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(42))
    resources = tiny.on_ranks(2, packing=True)
    study = sweeper.run(tiny.spec_for(models("mistral"), rows, train=TRAIN, sweep=SWEEP, resources=resources))
    assert_no_reads(ranks=2)
    steps = [event for event in events("sweeps/tiny/trials/0") if event["type"] == "step"]
    assert [step["examples"] for step in steps] == [4, 8, 12, 16, 20, 24, 28, 29]
    assert (
        len({step["metrics"]["train_loss"] for step in steps})
        == len({step["metrics"]["grad_norm"] for step in steps})
        == 8
    )
    assert study.best().eval_loss == approx(reference.trained_score(study, {}), abs=1e-4)


@pytest.mark.objectives
@pytest.mark.parametrize(
    ("kind", "objective", "resources"),
    [
        ("llama", "sft", {"packing": False, "micro_batch_size": 3, "activation_checkpointing": True}),
        ("mistral", "dpo", {"max_memory": "8GiB"}),  # whose weights stay in 4 bits
        ("mistral", "orpo", {}),
        ("bert", "classification", {}),
        ("mistral", "reward", {}),
    ],
)
def test_no_objective_or_layout_reads_between_reports(models, monkeypatch, kind, objective, resources):
    in_ranks.install(monkeypatch, "host_reads")
    rows = tiny.pairs(42) if objective == "sft" else None
    sweeper.run(objectives.spec_for(models(kind), objective, rows, train=TRAIN, sweep=SWEEP, resources=resources))
    assert_no_reads()
