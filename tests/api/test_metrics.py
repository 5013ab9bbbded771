"""Studies that are ranked by generated text, and what their stored answers give afterwards."""

import json
import re
import shutil
from pathlib import Path

import optuna
import pytest
import sacrebleu
from pytest import approx

import sweeper
from sweeper.wording import printable
from tests.results.test_report import MARKUP, opened
from tests.support import reference, tiny
from tests.support.commands import cli, cli_json, write_spec
from tests.support.wandb_server import offline_runs

SCORER = """
def share(completions, words, **columns):
    return [sum(word in text for word in own) / len(own) for text, own in zip(completions, words)]
"""
HOSTILE = f"{MARKUP}\x1b[2J\u202e\nreference | forged"


def rows():
    return [row | {"words": row["completion"].split()} for row in tiny.pairs(60, longest=3)]


def spec_in(models, **sweep):
    Path("checks.py").write_text(SCORER)
    Path("other.txt").write_text("the old barn\nunder a hill\n")
    metrics = {"chrf": {}, "share": {"scorer": "checks.py:share", "direction": "maximize"}}
    metrics["kept"] = {"kind": "loss", "data": "other.txt"}
    sweep = {"metric": "share", "select": "best", "evaluate_at": [0.5], "generation": {"max_new_tokens": 6}} | sweep
    data = Path(tiny.write_jsonl("rows.jsonl", rows())).name
    return tiny.spec_for(models("mistral"), data, metrics=metrics, sweep=sweep, train={"epochs": 3})


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("finished"))
        cli("run", write_spec(spec_in(models) | {"train": {"epochs": 3}, "search": {"learning_rate": [1e-4, 2e-2]}}))
    return folder


@pytest.fixture
def study(finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    return sweeper.open_study("tiny")


def answers_of(model, shown, most=6):
    tokenizer = tiny.build_tokenizer("mistral")
    return reference.answers(model, tokenizer, [tokenizer(row["prompt"])["input_ids"] for row in shown], most)


def share_of(shown, texts):
    wanted = [row["reference"].split() for row in shown]
    return [sum(word in text for word in words) / len(words) for text, words in zip(texts, wanted, strict=True)]


def test_each_stored_score_is_what_plain_generate_and_the_library_or_function_give(study):
    shown = cli_json("samples", "tiny", 0, 1)
    tokenizer = tiny.build_tokenizer("mistral")
    references = [row["reference"] for row in shown]
    assert len(shown) == 18 and list(shown[0]) == ["prompt", "reference", "untuned", "outputs", "scores"]
    texts = [[*tokenizer(text)["input_ids"], 1] for text in ("the old barn", "under a hill")]
    other = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in texts]
    measured = [(reference.reload(study, trial), trial.metrics, str(trial.number)) for trial in study.trials()]
    for model, stored, number in [*measured, (reference.load_base(study.spec), study.status()["baseline"], None)]:
        said = answers_of(model, shown)
        assert said == [row["outputs"][number] if number else row["untuned"] for row in shown]
        assert stored["chrf"] == approx(sacrebleu.corpus_chrf(said, [references]).score)
        assert stored["share"] == approx(sum(share_of(shown, said)) / 18)
        assert stored["kept"] == approx(reference.score(model, other), abs=1e-4)
        assert not number or [row["scores"][number]["share"] for row in shown] == share_of(shown, said)
    best = cli_json("best", "tiny")
    assert best["value"] > 0 and best["gain_interval"][0] < best["gain"] < best["gain_interval"][1]
    assert all({"chrf", "share", "kept"} <= set(point) for point in best["history"]) and best["examples"] == 18
    winner = str(best["number"])
    worst = [row["scores"][winner]["share"] for row in cli_json("samples", "tiny", "--worst", 3)]
    assert worst == sorted(row["scores"][winner]["share"] for row in shown)[:3]


def test_score_adds_a_metric_to_every_evaluation_without_a_model(study):
    shutil.rmtree("sweeps/tiny/tokens")
    done = cli_json("score", "tiny", "--set", "metrics.bleu={}", "--set", "model.name=./gone")
    assert done["metrics"]["bleu"] == {"evaluations": 5, "answers": 18} and not done["metrics"]["share"]["evaluations"]
    shown = study.samples(1)
    expected = sacrebleu.corpus_bleu([row["outputs"]["1"] for row in shown], [[row["reference"] for row in shown]])
    assert study.trial(1).metrics["bleu"] == approx(expected.score) and "bleu" in study.status()["baseline"]
    assert all("bleu" in point for trial in study.trials() for point in trial.history)
    assert "up to date" in cli("score", "tiny").stdout and "bleu" in cli("trials", "tiny").stdout
    assert "cannot change" in cli("score", "tiny", "--set", "sweep.metric=chrf", code=2).stderr


def test_a_changed_scorer_rescores_all_before_the_study_goes_on_and_a_broken_one_changes_nothing(study):
    before = study.trials()
    winner = study.best().number
    Path("checks.py").write_text(SCORER.replace("    return", "    assert len(words) < 9\n    return"))
    assert "AssertionError" in cli("run", "spec.yaml", code=1).stderr and study.trials() == before

    Path("checks.py").write_text(SCORER.replace("[sum", "[1 - sum"))
    said = cli("run", "spec.yaml").stdout
    assert "Scoring share on 5 stored evaluations" in said and "started" not in said
    mirrored = optuna.load_study(study_name="tiny", storage="sqlite:///sweeps/sweeper.db").trials
    for old, new, theirs in zip(before, study.trials(), mirrored, strict=True):
        assert [1 - point["share"] for point in old.history] == approx([point["share"] for point in new.history])
        assert new.selected_at == old.selected_at and new.value == theirs.value == approx(1 - old.value)
    assert study.best().number != winner


def test_the_verdict_says_when_the_loss_disagrees_answers_are_cut_and_examples_are_too_few(study):
    by_loss = min(study.trials(), key=lambda trial: trial.eval_loss).number
    with study.store.change() as change:
        for trial in change.trials():
            trial.value = 0.5 if trial.number == by_loss else 0.6
            trial.history = [point.with_scores({"share": trial.value}) for point in trial.history]
            for place, point in change.evaluations(trial.number).items():
                right = 9 if trial.number == by_loss else 11
                point.examples.scores["share"] = [1.0] * right + [0.0] * (18 - right)
                point.examples.cut[:] = [0, 1, 2]
                change.save_point(trial.number, place, point)
            change.save(trial)
    said = cli("best", "tiny").stdout
    verdict = study.verdict()
    assert verdict["loss_winner"] == by_loss and f"The loss would pick a different winner: trial {by_loss}" in said
    assert verdict["tied"] == [by_loss] and 30 < verdict["examples_needed"] < 90
    assert f"18 eval examples are too few to tell trials apart: about {verdict['examples_needed']} would" in said
    assert "3 of the winner's 18" in said


def test_a_changed_set_leaves_no_old_loss_beside_new_ones(study):
    Path("other.txt").write_text("a red fox\n")
    assert "5 earlier values of kept" in cli("run", "spec.yaml").stdout
    assert not any("kept" in point for trial in study.trials() for point in trial.history)
    assert "sweep.generation" in cli("run", "spec.yaml", "--set", "sweep.generation.max_examples=5", code=2).stderr


@pytest.mark.integration
def test_several_right_answers_are_shown_and_a_scorers_direction_picks_among_them(models):
    Path("checks.py").write_text("def size(completions, references):\n    return [len(text) for text in references]")
    data = [{"prompt": row["prompt"], "answers": ["red", "red fox"]} for row in tiny.pairs(20)]
    metrics = {"ranking": {"scorer": "checks.py:size"}, "errors": {"scorer": "checks.py:size"}}
    sweep = {"metric": "ranking", "direction": "minimize", "evaluate_at": [1], "generation": {"max_new_tokens": 2}}
    study = sweeper.run(
        tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", data), metrics=metrics, sweep=sweep)
    )
    assert (study.best().value, study.best().metrics["errors"]) == (len("red"), len("red fox"))
    later = tiny.write_jsonl("later.jsonl", [{"prompt": "a new question", "answers": ["red", "red fox"]}])
    scores = cli_json("eval", "tiny", "--data", later)["results"][0]["metrics"]
    assert (scores["ranking"], scores["errors"]) == (len("red"), len("red fox"))
    cli("score", "tiny", "--set", "metrics.errors.direction=minimize")
    assert study.best().metrics["errors"] == len("red") and "up to date" in cli("score", "tiny").stdout
    with opened("tiny") as page:
        shown = page.locator("#answers tbody td:nth-child(2)").first.locator("div").all_text_contents()
    assert shown == ["red", "also right: red fox"]
    cli("sync", "tiny", "--set", "wandb.mode=offline", "--set", "wandb.answers=true")
    (file,) = Path("sweeps/tiny/wandb").glob("offline-run-*summary/files/media/table/answers*")
    table = json.loads(file.read_text())
    assert table["data"][0][table["columns"].index("other_references")] == "red fox"


def test_a_scorer_and_a_pattern_are_tried_before_anything_trains(models):
    spec = spec_in(models)
    Path("checks.py").write_text("def share(completions, references): return [int(a == b) for a, b in [(1, 1)]]")
    assert "returned 1 values for 4 answers" in cli("run", write_spec(spec), code=2).stderr
    spec["metrics"] = {"share": {"kind": "exact_match", "extract": "####"}}
    assert "matches none of the references" in cli("run", write_spec(spec), code=2).stderr
    assert not Path("sweeps/tiny/trials").exists()


def test_answers_stay_text_in_the_terminal_and_the_report_with_the_most_changed_first(study):
    best = study.best()
    with study.store.change() as change:
        untuned = change.examples(-1, 0.0).answers
        for place, point in change.evaluations(best.number).items():
            point.examples.answers[:] = [*untuned[:5], HOSTILE, untuned[6] + "!", *untuned[7:]]
            change.save_point(best.number, place, point)
    said = cli("samples", "tiny").stdout
    assert "\x1b" not in said and "\u202e" not in said and "| reference | forged" in said and "8 of 18" in said
    with opened("tiny") as page:
        cells = page.locator("#answers tbody td:nth-child(4)").all_text_contents()
        assert len(cells) == 18 and cells[0].startswith(MARKUP) and cells[1].endswith("!")
        assert page.locator("#answers tbody td").first.text_content() == study.samples()[5]["prompt"]
        assert page.locator("img, a").count() == 0 and page.locator("#answers").is_visible()
        assert "chrf" in page.locator("#trials thead").inner_text()


@pytest.mark.integration
def test_confirm_export_and_wandb_follow_the_metric_and_its_rescoring(study):
    cli("sync", "tiny", "--set", "wandb.mode=offline", "--set", "wandb.answers=true")
    (file,) = Path("sweeps/tiny/wandb").glob("offline-run-*summary/files/media/table/answers*")
    table = json.loads(file.read_text())
    winner = str(study.best().number)
    assert sorted(row[:4] for row in table["data"]) == sorted(
        [row["prompt"], row["reference"], row["untuned"], row["outputs"][winner]] for row in study.samples()
    )
    before = cli_json("confirm", "tiny", "--top", 1, "--seeds", 2)["confirmation"]["finalists"][0]["scores"]
    Path("checks.py").write_text(SCORER.replace("[sum", "[2 * sum"))
    assert "confirmed on the old scores" in cli("score", "tiny").stdout and study.verdict()["confirmation"] is None
    runs = [run for run in offline_runs("sweeps/tiny") if "share" in run["summary"]]
    assert [run["summary"]["share"] for run in runs] == [trial.value for trial in study.trials()]
    again = cli("confirm", "tiny", "--top", 1, "--seeds", 2).stdout
    assert "started" not in again and study.verdict()["confirmation"]["finalists"][0]["scores"] == [
        2 * n for n in before
    ]
    assert printable(study.samples()[0]["outputs"][winner].strip()) in cli("export", "tiny", "out").stdout
    cli("check", "out/sweep.yaml")


@pytest.mark.integration
def test_a_study_by_loss_keeps_a_few_answers_of_the_chosen_weights_and_can_take_a_metric_later(models):
    train = {"learning_rate": 0.01, "epochs": 48}
    data = {"max_train_examples": 7}  # so few that it overfits on any CPU
    spec = tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", rows()), train=train, data=data)
    spec |= {
        "sweep": {"generation": {"max_new_tokens": 6}, "pruner": "none", "trials": 1},
        "search": {"lora_r": [8, 9]},
    }
    study = sweeper.run(write_spec(spec))
    shown = study.samples()
    best = study.best()
    assert best.selected_at < 1 and len(shown) == 8 and list(best.metrics) == ["bits_per_byte"]
    assert [row["outputs"]["0"] for row in shown] == answers_of(reference.reload(study, best), shown)
    assert [row["untuned"] for row in shown] == answers_of(reference.load_base(study.spec), shown)
    merged = sweeper.export("tiny", "merged", merge=True)["samples"]
    model = reference.load_base(study.spec.with_settings({"model.quantization": "none"}), "merged")
    assert len(merged) == 3 and [row["output"] for row in merged] == answers_of(model, merged)

    assert "with 8 answers each" in cli("score", write_spec(spec | {"metrics": {"chrf": {}}})).stdout
    assert "chrf" in study.best().metrics
    said = cli("run", "spec.yaml", "--trials", 2).stdout
    assert ["chrf" in trial.metrics for trial in study.trials()] == [False, True] and "left empty" in said
    assert all(row["untuned"] is not None for row in study.samples(1)) and len(study.samples(1)) == 18
    assert re.search(r"no trial 9", cli("samples", "tiny", 9, code=2).stderr)
