"""A row may have several right answers: the first is trained, and a metric takes the best over all."""

import json
from pathlib import Path

import pytest
import sacrebleu

from sweeper.api.data import prepare_data
from sweeper.metrics.rewards import AnswerGroup, Rewards
from sweeper.metrics.scoring import Scoring, value_of
from sweeper.protocol.examples import Question
from sweeper.spec.settings import Measure, RewardPart
from tests.support import objectives, templates
from tests.support.rows import read, write_table

SHAPES = {
    "NQ-open": {"answer": ["eight", "8", "eight"]},
    "SQuAD": {"answers": {"text": ["eight", "8"], "answer_start": [3, 40]}},
    "SQuAD's own file": {"answers": [{"text": "eight", "answer_start": 3}, {"text": "8", "answer_start": 40}]},
    "TriviaQA": {"answer": {"aliases": ["8", "eight"], "normalized_aliases": ["viii"], "value": "eight"}},
    "a number": {"golden_answers": ["eight", 8]},
}


@pytest.mark.parametrize("objective", ["sft", "grpo"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_published_shape_gives_its_answers_in_json_and_in_a_table(shape, objective):
    rows = [{"question": "Legs?", **SHAPES[shape]}]
    for spell in (None, json.dumps, repr):
        reading = read(write_table(rows, spell) if spell else rows, objective)
        assert reading.said == [["Legs?", "eight", "8"]] and "1 rows have a list of right answers" in reading.notes


@pytest.mark.parametrize(
    ("cells", "data", "answers"),
    [
        ({"answer": ["ice"]}, {"template": {"completion": "{{ answer }}"}}, ["ice"]),
        ({"answer": "ice", "also": ["Ice", "ice"]}, {"columns": {"answers": "also"}}, ["ice", "Ice"]),
        ({"answers": "{'text': array(['a', 'b'], dtype=object), 'answer_start': array([1, 5])}"}, {}, ["a", "b"]),
        ({"answer": "[0, 1]"}, {}, ["[0, 1]"]),
        ({"answers": {"text": [], "answer_start": []}}, {}, [""]),
    ],
)
def test_what_is_a_list_of_answers_and_what_is_one(cells, data, answers):
    assert read([{"question": "Q", **cells}], **data).said == [["Q", *answers]]


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_the_first_is_the_target_and_the_question_has_them_all(objective):
    model = templates.model_with(templates.source("qwen2_5"), "model")
    row = {"question": "Legs?", "answer": ["eight", "<think>\nFour pairs.\n</think>\n\n8"]}
    train = {"rewards": ["exact_match"]} if objective == "grpo" else {}
    data = {"eval": "rows.jsonl", "overlap": "keep"}
    tokens = prepare_data(objectives.spec_for(model, objective, [row], data=data, train=train))
    assert templates.targets(templates.marked(tokens)) == ["eight<|im_end|>"]
    (question,) = tokens.questions("eval", 1)
    assert Question.from_json(json.loads(json.dumps(question.to_json()))).references == ["eight", "8"]


def questions_for(references):
    return [Question(0, 0, "", first, other_references=others or None) for first, *others in references]


def rows_of(measure, answers, references):
    (rows,), _ = Scoring(questions_for(references), Path.cwd()).rows("metric", measure, [answers])
    return rows


def test_a_built_in_takes_each_answers_best_score():
    references = [["eight", "8"], ["ice"], ["Mars", "the red planet"]]
    answers = ["8.0", "8", "red planet"]
    assert rows_of(Measure(kind="exact_match"), answers, references) == [1, 0, 0]
    assert rows_of(Measure(kind="token_f1"), ["8", *answers[1:]], references) == pytest.approx([1, 0, 4 / 5])
    assert rows_of(Measure(kind="exact_match", extract=r"\d+"), ["so 8", "none"], [["7 legs", "8 legs"]] * 2) == [1, 0]


@pytest.mark.parametrize(("kind", "theirs"), [("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)])
def test_a_corpus_metric_is_sacrebleus_with_several_references(kind, theirs):
    answers = ["The cat sat on the mat today.", "It is raining now in Oslo."]
    references = [["The cat sat on a rug.", "A cat sat on the mat today."], ["It is raining now in Bergen."]]
    streams = [[references[0][0], references[1][0]], [references[0][1], None]]
    score = value_of(kind, rows_of(Measure(kind=kind), answers, references))
    assert score == theirs(answers, streams).score != theirs(answers, streams[:1]).score


@pytest.mark.parametrize(("direction", "expected"), [("maximize", [4, 2]), ("minimize", [0, 2])])
def test_a_users_scorer_sees_each_reference_and_its_best_score_counts(direction, expected):
    Path("own.py").write_text(
        "def gap(completions, references):\n    return [abs(len(a) - len(b)) for a, b in zip(completions, references)]"
    )
    measure = Measure(scorer="own.py:gap", direction=direction)
    assert rows_of(measure, ["8", "a"], [["eight", "8"], ["ice"]]) == expected


def test_a_sampled_answer_is_rewarded_for_any_right_answer():
    (question,) = questions_for([["eight", "8"]])
    rewards = Rewards({"right": RewardPart(measure=Measure(kind="exact_match"), weight=1)}, Path.cwd(), [question])
    try:
        pending = rewards.submit(AnswerGroup(question, ["8", "six", "eight"], completions=[], trainer_state={}))
        assert pending.result(alive=lambda: None).sums == [1, 0, 1]
    finally:
        rewards.close()
