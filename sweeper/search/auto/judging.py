"""What `pruner: auto` stops."""

import math
from collections.abc import Sequence

from sweeper.protocol.messages import OPEN_STATES
from sweeper.search.auto import evidence
from sweeper.search.trials import Past, Stop, curve, standing_at
from sweeper.spec.settings import Spec

FRONT, NEAR = 0.33, 0.1  # the share of trials, and of their scores' range, that passes the first evaluation
FAIR_CHANCE, LIKELY = 0.08, 0.6  # of winning: what a whole trial's compute is worth in credit, and what always is


def judge(spec: Spec, trial: Past, others: Sequence[Past], at: float) -> Stop | None:
    """Judges the trial's first evaluation at or past the fraction `at`."""
    if not evidence.is_rationed(spec):
        return None
    others = [other for other in others if other.state != "diverged"]
    own = curve(spec, trial)
    (progress, score), best = own[-1], min(value for _, value in own)
    peers = [value for other in others if (value := standing_at(spec, other, at)) is not None]
    ahead, is_first = sum(value < score for value in peers), at == spec.sweep.evaluate_at[0]
    # One early score says little, so the first cut is generous.
    in_front = ahead == 0 or (is_first and (ahead < FRONT * len(peers) or _is_near_best(score, peers)))
    overfitted = spec.sweep.select == "best" and score > best
    elders = [other for other in others if other.state == "complete" or other.number < trial.number]
    if not overfitted and not any(other.state in ("complete", *OPEN_STATES) for other in elders):
        return None  # someone must reach the end
    stated = f"at {progress:.0%} its {spec.sweep.metric} was {spec.objective.score(score):.4g}"
    if evidence.holds_finals(spec, [*others, trial]):
        if trial.number >= spec.sweep.trials - evidence.FINALISTS or (is_first and in_front):
            return None
        later = "" if is_first else "; probes end here, and the last trials take the best ones to the end"
        return Stop("pruned", f"{stated}, rank {ahead + 1} of {len(peers) + 1}{later}")
    to_beat, credit = evidence.to_beat(spec, [*others, trial]), evidence.credit(spec, others)
    assert to_beat is not None
    trusted = in_front and credit > -1 and evidence.ranks_hold(spec, [*others, trial])
    if not overfitted and (trusted or score <= to_beat):
        return None
    others.sort(key=lambda other: min((value for _, value in curve(spec, other)), default=math.inf))
    forecast = evidence.forecast_of(spec, [*others[: evidence.MOST_MODELLED], trial])
    ends = [(trial.params, later) for later in evidence.scoring_fractions(spec, progress)]
    chances = forecast.outlook(ends, to_beat)[0]
    # Each chance must be worth the whole way to its evaluation. The bar rises tenfold for each whole trial of debt.
    price = FAIR_CHANCE * 10 ** min(progress - credit, 9)
    if any(chance >= min(LIKELY, price * (end - progress)) for chance, (_, end) in zip(chances, ends, strict=True)):
        return None
    chance = chances.max(initial=0.0)
    odds = (
        f"{f'a {chance:.0%}' if chance >= 0.01 else 'under a 1%'} chance of beating {spec.objective.score(to_beat):.4g}"
    )
    if overfitted:
        return Stop("complete", f"ended early: {stated}, worse than its best, and it had {odds}")
    return Stop("pruned", f"{stated}, and it had {odds}")


def _is_near_best(score: float, peers: list[float]) -> bool:
    return score < min(peers) + NEAR * (max(peers) - min(peers))
