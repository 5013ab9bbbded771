"""The built-in scores of generated text."""

from pathlib import Path

import pytest
import sacrebleu
from pytest import approx

from sweeper.metrics.scoring import Scoring, value_of
from sweeper.protocol.examples import Question
from sweeper.spec.settings import Measure


def score(kind, answers, references, **options):
    """Returns a metric's score of one answer, or of a list of them."""
    if isinstance(answers, str):
        answers = [answers]
        references = [references]
    scoring = Scoring([Question(0, 0, "", reference) for reference in references], Path())
    (rows,), _ = scoring.rows(kind, Measure(kind=kind, **options), [answers])
    return value_of(kind, rows)


def test_rouge_and_token_f1_match_a_count_by_hand():
    expected = {"rouge1": 4 / 7, "rouge2": 2 / 5, "rougeL": 4 / 7, "token_f1": 4 / 7, "exact_match": 0}
    assert {kind: score(kind, "the red fox", "The red, owl sings") for kind in expected} == approx(expected)
    assert score("token_f1", "no no no", "no way") == approx(2 / 5)
    assert [score("token_f1", said, "👍") for said in ("👍", "👎", "")] == [1, 0, 0]


@pytest.mark.parametrize("kind", ["rouge1", "token_f1"])
@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("你好吗", "你好。", 4 / 5),
        ("दिन का काम", "दान की कमी", 0),
        ("दिन का काम।", "दिन की कमी", 1 / 3),
        ("cafe\u0301 你好", "café 你们", 2 / 3),
        ("ذهب الولد، إلى البيت", "ذهب الولد إلى المدرسة؟", 3 / 4),
        ("แมวดำ", "แมวขาว", 6 / 11),
        ("ไม้", "ไม่", 1 / 2),
    ],
)
def test_words_are_counted_in_every_script(kind, answer, reference, expected):
    assert score(kind, answer, reference) == approx(expected)


@pytest.mark.parametrize(
    ("one", "other", "equal"),
    [
        *((one, other, True) for one, other in [(" yes\n", "yes"), ("cafe\u0301", "café"), ("007", "007")]),
        *(
            (one, "1000.0", True)
            for one in ["1,000", "1000", "+1000.", "1e3", "१०००", "\u0661\u066c\u0660\u0660\u0660", "๑๐๐๐", "\uff11000"]
        ),
        *((one, other, True) for one, other in [("1,00,000", "100000"), ("\u22120.50", "-.5"), ("0", "0.0")]),
        *((one, other, False) for one, other in [("Yes", "yes"), ("007", "7"), ("1,5", "15"), ("1,2,3", "123")]),
        *((one, other, False) for one, other in [("9007199254740993", "9007199254740992"), ("-5", "5"), ("", "0")]),
    ],
)
def test_exact_match_compares_numbers_as_numbers(one, other, equal):
    assert score("exact_match", one, other) == equal


def test_extract_compares_the_last_match_on_both_sides():
    options = {"extract": r"####\s*(\S+)"}
    said = ["#### 3, no:\n#### 1,000", "#### 1000 #### 3", "1000", "#### 7"]
    scores = [score("exact_match", text, "Twice 500.\n#### 1000.0", **options) for text in said]
    assert scores == [1, 0, 0, 0]
    assert score("exact_match", "so #### 7", "7", **options) == 1
    assert score("exact_match", "nothing", "a", extract="a(b*)") == 0
    assert score("json_valid", "```json\n{}\n```", "{}", extract="(?s)```json(.*?)```") == 1


def test_json_is_valid_only_by_the_standard():
    valid = ['{"a": [1, null]}', " [] ", "1" * 5000]
    invalid = ["", "{'a': 1}", "[NaN]", "{} and", "[" * 100_000]
    assert score("json_valid", valid, valid) == 1 and score("json_valid", invalid, invalid) == 0


@pytest.mark.parametrize(
    ("answers", "references", "tokenize"),
    [
        (["The cat sat on the mat.", "", "It rains."], ["The cat sat on a mat.", "Yes", "It is raining now."], "13a"),
        (["वह आज सुबह घर गया था"], ["वह आज सुबह घर आया था"], "13a"),
        (["ذهب الولد إلى البيت اليوم"], ["ذهب الولد إلى البيت أمس"], "13a"),
        (["今天天气很好，我们去公园。", "OK 好的"], ["今天天气不错，我们去公园。", "好的"], "zh"),  # noqa: RUF001
        (["แมวดำนอนบนเสา"], ["แมวขาวนอนบนเสา"], "char"),
    ],
)
def test_bleu_and_chrf_are_sacrebleus_for_the_corpus(answers, references, tokenize):
    assert (
        0 < score("bleu", answers, references) == sacrebleu.corpus_bleu(answers, [references], tokenize=tokenize).score
    )
    assert 0 < score("chrf", answers, references) == sacrebleu.corpus_chrf(answers, [references]).score
