"""Seeded simulations with a known truth."""

import numpy as np
import pytest
import scipy

from sweeper.results.statistics import compare, compare_scores, mean_interval, tied_over_seeds
from tests.support import tiny

REPEATS = 1000


def eval_set(random, trials, prompts):
    """Every trial truly gains 0.5 a token. Examples differ in length, and come in threes that share their luck."""
    groups = np.repeat(np.arange(prompts), 3)
    targets = random.randint(5, 60, len(groups))
    untuned = targets * random.gamma(20, 0.15, len(groups))
    shared = random.gamma(9, 0.5 / 9, prompts)[groups]
    luck = random.normal(0, 0.05, (trials, prompts))[:, groups] + random.normal(0, 0.05, (trials, len(groups)))
    return untuned - targets * (shared + luck), untuned, targets, groups


@pytest.mark.integration
@pytest.mark.parametrize(("trials", "prompts"), [(1, 50), (3, 20), (24, 50)])
def test_the_gain_is_covered_and_equal_trials_are_seldom_called_different(trials, prompts):
    random = np.random.RandomState(0)
    comparisons = [compare(*eval_set(random, trials, prompts), resamples=300) for _ in range(REPEATS)]
    intervals = [comparison.gain_interval for comparison in comparisons]
    covered = np.mean([low <= 0.5 <= high for low, high in intervals])
    called_different = np.mean([len(comparison.tied) < trials - 1 for comparison in comparisons])
    print(f"covered {covered:.1%}, called different {called_different:.1%}")
    assert 0.93 <= covered <= 0.97 and called_different <= 0.06


def test_a_trial_that_is_truly_worse_is_not_tied():
    losses, untuned, targets, groups = eval_set(np.random.RandomState(1), 4, 50)
    losses[2] += 0.08 * targets
    assert len(tied := compare(losses, untuned, targets, groups).tied) == 2 and 2 not in tied


def right_or_wrong(random, untuned, tuned, trials, examples=100):
    """Some examples are harder than others, and each model has luck of its own."""
    ease = random.normal(0, 0.8, examples) + random.normal(0, 0.6, (trials + 1, examples))
    rows = (ease < scipy.stats.norm.ppf([untuned, *[tuned] * trials])[:, None]).astype(float)
    return np.concatenate([rows[:1], sorted(rows[1:], key=sum, reverse=True)])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("untuned", "tuned", "trials"),
    [
        (0, 0.01, 1),
        (0, 0.04, 1),
        (0, 0.5, 1),
        (0, 0.97, 1),
        (0.3, 0.3, 1),
        (0.4, 0.6, 1),
        (0.9, 0.95, 3),
        (0.2, 0.4, 24),
    ],
)
def test_the_gain_in_a_right_or_wrong_metric_is_covered_on_100_examples(untuned, tuned, trials):
    random = np.random.RandomState(0)
    studies = (right_or_wrong(random, untuned, tuned, trials) for _ in range(REPEATS))
    comparisons = [compare_scores(rows, np.arange(100), resamples=300) for rows in studies]
    lows, highs = np.array([comparison.gain_interval for comparison in comparisons]).T
    covered = np.mean((lows <= tuned - untuned) & (tuned - untuned <= highs))
    called_different = np.mean([len(comparison.tied) < trials - 1 for comparison in comparisons])
    print(f"covered {covered:.1%}, width {np.mean(highs - lows):.3f}, called different {called_different:.1%}")
    assert covered >= 0.93 and called_different <= 0.06 and np.mean(highs - lows) < 0.28


def test_the_examples_that_a_tie_asks_for_do_tell_the_trials_apart():
    wins = [1.0] * 12 + [0.0] * 8 + [1.0, 0.0] * 40
    loses = [0.0] * 12 + [1.0] * 8 + [1.0, 0.0] * 40
    rows = np.array([[0.0] * 100, wins, loses])
    comparison = compare_scores(rows, np.arange(100))
    assert comparison.tied == [1]
    assert comparison.growth == pytest.approx(1.96**2 * 0.2 / 0.04**2 / 100, rel=0.25)  # McNemar's
    for copies, tied in ((int(comparison.growth / 2), [1]), (int(comparison.growth) + 1, [])):
        assert compare_scores(np.tile(rows, copies), np.arange(100 * copies)).tied == tied


def test_a_corpus_metric_is_resampled_as_sacrebleu_scores_each_resampled_corpus():
    from sacrebleu import corpus_bleu

    from sweeper.metrics.corpus import bleu, bleu_counts

    random = np.random.RandomState(0)
    references = [" ".join(random.choice(tiny.WORDS, random.choice([4, 30]))) for _ in range(60)]
    said = [text if len(text) > 50 and random.rand() < 0.7 else "nothing like it" for text in references]
    counts = np.array([bleu_counts(texts, [[text] for text in references]) for texts in (["no"] * 60, said)], float)
    draws = random.randint(60, size=(300, 60))
    scores = [corpus_bleu([said[n] for n in draw], [[references[n] for n in draw]]).score for draw in draws]
    assert compare_scores(counts, np.arange(60), bleu).gain_interval == pytest.approx(
        np.quantile(scores, [0.025, 0.975]), abs=4
    )


@pytest.mark.parametrize(("recipes", "seeds", "critical"), [(3, 3, 4.339), (2, 5, 3.261)])
@pytest.mark.integration
def test_means_over_seeds_are_covered_and_equal_recipes_are_seldom_called_different(recipes, seeds, critical):
    studies = np.random.RandomState(0).normal(1.5, 0.0075, (4 * REPEATS, recipes, seeds))
    winners = studies.mean(2).argmin(1)
    of_winners = [mean_interval(scores[winner]) for scores, winner in zip(studies, winners, strict=True)]
    of_any = [mean_interval(scores[0]) for scores in studies]
    covered = np.mean([low <= 1.5 <= high for low, high in of_any])
    picked = np.mean([low <= 1.5 <= high for low, high in of_winners])
    # SciPy's test is too slow for them all, so they are judged by the textbook's table, and the close calls by both.
    gaps = np.ptp(studies.mean(2), axis=1) / np.sqrt(studies.var(2, ddof=1).mean(1) / seeds)
    different = np.mean(gaps > critical)
    for index in np.argsort(abs(gaps - critical))[4:10]:
        assert (len(tied_over_seeds(studies[index], winners[index])) < recipes - 1) == (gaps[index] > critical)
    print(f"covered {covered:.1%}, the winner's {picked:.1%}, called different {different:.1%}")
    assert 0.93 <= covered <= 0.97 and 0.93 <= picked <= 0.97 and different <= 0.06
    assert tied_over_seeds([[1.50, 1.51, 1.49], [1.51, 1.50, 1.52], [1.60, 1.61, 1.59]], 0) == [1]


def test_scores_without_any_spread_are_tied_only_if_equal():
    assert tied_over_seeds([[1.0, 1.0], [1.0, 1.0], [2.0, 2.0]], 0) == [1]
    assert mean_interval([0.5, 0.5, 0.5]) == (0.5, 0.5)
