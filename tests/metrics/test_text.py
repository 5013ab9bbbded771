"""Scores of generated text."""

import pytest

from sweeper.spec.metrics import scorers


def scores(completion, reference):
    return {
        name: score(completions=[completion], references=[reference])[0]
        for name, score in scorers("generations").items()
    }


def test_rouge_matches_a_count_by_hand_in_english_and_chinese():
    expected = {"rouge1": 4 / 7, "rouge2": 2 / 5, "rougeL": 4 / 7, "exact_match": 0}
    assert scores("the red fox", "The red owl sings") == pytest.approx(expected)
    assert scores("你好吗", "你好")["rouge1"] == pytest.approx(4 / 5)
    assert scores(" yes\n", "yes")["exact_match"] == 1


def test_rouge_tells_words_apart_by_their_marks():
    assert scores("दिन का काम", "दान की कमी")["rouge1"] == 0
    assert scores("दिन का काम", "दिन की कमी")["rouge1"] == pytest.approx(1 / 3)
    assert scores("cafe\u0301 你好", "café 你们")["rouge1"] == pytest.approx(2 / 3)
