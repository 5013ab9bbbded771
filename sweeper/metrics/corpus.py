"""BLEU and chrF as sacrebleu gives them, from 0 to 100. Neither is a mean of its sentences' scores."""

import functools

from sacrebleu.metrics import BLEU, CHRF

from sweeper.metrics import compat
from sweeper.metrics.words import has_han, spaced

chrf_counts = functools.partial(compat.sentence_counts, CHRF())
chrf = functools.partial(compat.score_of_counts, CHRF())
bleu = functools.partial(compat.score_of_counts, BLEU())


def bleu_counts(completions: list[str], references: list[list[str]]) -> list[list[float]]:
    """Returns each answer's n-gram counts for BLEU."""
    # sacrebleu's default tokeniser would take a whole Chinese or Thai sentence for one word.
    is_mostly_chinese = 2 * sum(has_han(texts[0]) for texts in references) > len(references)
    metric = BLEU(tokenize="zh" if is_mostly_chinese else "13a", force=True)
    spaced_references = [list(map(spaced, texts)) for texts in references]
    return compat.sentence_counts(metric, list(map(spaced, completions)), spaced_references)
