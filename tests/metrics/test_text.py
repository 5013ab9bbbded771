"""Scores of generated text."""

import pytest

from sweeper.training.text_metrics import TEXT_METRICS, score_text


def test_rouge_matches_a_count_by_hand_in_english_and_chinese():
    assert score_text("the red fox", "The red owl sings") == pytest.approx([4 / 7, 2 / 5, 4 / 7, 0])
    assert score_text("你好吗", "你好")[0] == pytest.approx(4 / 5)
    assert score_text(" yes\n", "yes")[3] == 1


def test_rouge_tells_words_apart_by_their_marks():
    def rouge1(answer, reference):
        return score_text(answer, reference)[TEXT_METRICS.index("rouge1")]

    assert rouge1("दिन का काम", "दान की कमी") == 0 and rouge1("दिन का काम", "दिन की कमी") == pytest.approx(1 / 3)
    assert rouge1("cafe\u0301 你好", "café 你们") == pytest.approx(2 / 3)
