"""The scores of labels and of numbers, and their intervals."""

import numpy as np
from pytest import approx
from scipy.stats import spearmanr

from sweeper.metrics.scoring import tallied, total_of, value_of
from sweeper.protocol.stopping import regression_divergence_reason
from sweeper.results.statistics import compare_scores


def test_a_class_that_never_occurs_counts_in_macro_f1_only_under_multilabel():
    # Class 0 has an F1 of 2/3, class 2 has one of 4/5, and class 1 never occurs.
    assert value_of("macro_f1", [[0, 0], [0, 2], [2, 2], [2, 2]]) == approx((2 / 3 + 4 / 5) / 2)
    rows = [[[0, 2], [0, 2], 3], [[0], [2], 3], [[2], [2], 3], [[], [], 3]]
    assert value_of("macro_f1", rows) == approx((2 / 3 + 4 / 5) / 3)
    assert value_of("micro_f1", [[0, 0]]) == 0


def test_spearman_is_scipys_with_ties_and_0_for_a_constant_answer():
    pairs = np.random.RandomState(0).randint(5, size=(40, 2)) * [1000.0, 0.1]
    assert value_of("spearman", pairs.tolist()) == approx(spearmanr(pairs).statistic, abs=1e-12)
    assert value_of("spearman", [[1, 7], [2, 7], [3, 7]]) == 0


def test_the_interval_of_a_gain_in_spearman_covers_the_truth():
    random = np.random.RandomState(0)
    truth = 6 / np.pi * (np.arcsin(0.9 / 2) - np.arcsin(0.6 / 2))  # of normal variables with these correlations
    covered = 0
    for _ in range(100):
        labels, *noises = random.normal(size=(3, 80))
        models = [
            np.stack([labels, r * labels + np.sqrt(1 - r * r) * noise], 1)
            for r, noise in zip((0.6, 0.9), noises, strict=True)
        ]
        comparison = compare_scores(tallied("spearman", models), np.arange(80), total_of("spearman"), resamples=200)
        covered += comparison.gain_interval[0] < truth < comparison.gain_interval[1]
    assert 89 <= covered <= 99


def test_a_regression_diverges_at_the_same_ratio_in_any_unit():
    for unit in (1e-6, 1.0, 1e6):
        assert regression_divergence_reason("mae", {"eval_loss": 3 * unit}, untuned_loss=unit) is None
        assert "exploded" in regression_divergence_reason("mae", {"eval_loss": 30 * unit}, untuned_loss=unit)
