"""A final model's training split has each row outside the test set once, wherever the study had put it."""

from pathlib import Path

import pytest

from sweeper.api.data import prepare_data
from sweeper.data import all_rows
from sweeper.data.prepared import Prepared
from tests.support import objectives, reference, tiny

ROWS = tiny.pairs(40)


def with_all_rows(spec):
    stored = prepare_data(spec)
    into = Prepared(Path("final"))
    all_rows.write(stored, stored, into)
    assert into.is_whole() and into.split("eval").digest() == stored.split("eval").digest()
    return stored, into


def examples(prepared, name):
    return list(prepared.split(name).labelled(encoder_decoder=False))


def test_rows_that_were_sampled_out_or_left_out_come_back_and_those_of_two_files_count_once(models):
    other_answer = ROWS[0] | {"completion": " owl"}
    data = {
        "eval": tiny.write_jsonl("eval.jsonl", [other_answer, ROWS[1], *ROWS[30:36]]),
        "test": tiny.write_jsonl("test.jsonl", [ROWS[2], *ROWS[36:]]),
        "max_train_examples": 5,
        "max_eval_examples": 3,
    }
    _, final = with_all_rows(tiny.spec_for(models("mistral"), tiny.write_jsonl("rows.jsonl", ROWS[:30]), data=data))
    tokenizer = tiny.build_tokenizer("mistral")
    wanted = [*ROWS[:2], *ROWS[3:30], other_answer, *ROWS[30:36]]
    assert examples(final, "train") == [reference.tokenised(tokenizer, row) for row in wanted]
    assert final.split("train").answer(len(wanted) - 1) == wanted[-1]["completion"]


@pytest.mark.parametrize(("kind", "objective"), [("mistral", "dpo"), ("bert", "classification")])
def test_pairs_and_labels_keep_their_sides_and_their_classes(models, kind, objective):
    rows = objectives.rows_for(objective)
    data = {"eval": tiny.write_jsonl("eval.jsonl", rows[:31:-1]), "test": 0.2}
    stored, final = with_all_rows(objectives.spec_for(models(kind), objective, rows[:32], data=data))
    assert examples(final, "train") == examples(stored, "train") + examples(stored, "eval")
    assert final.read_summary().train.examples == 42 - len(stored.split("test"))


def test_the_untuned_models_outputs_are_not_taken_along_to_other_rows(models):
    spec = objectives.spec_for(models("mistral"), "dpo")
    prepare_data(spec).reference("nf4").mkdir()
    assert not list(with_all_rows(spec)[1].path.glob("untuned-*"))
