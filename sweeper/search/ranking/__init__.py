"""What the search ranks a trial by. The rest of the search sees only `RankedTrial`s, and their costs.

An evaluation's cost is its score, signed so that lower is better. Two kinds of evaluation get another cost, worse than
any real one: those whose metric is still flat, and those that are past a limit. A trial that died has no final cost.
"""

from collections.abc import Sequence

from sweeper.search.ranking.flat_metrics import rank_flat_points_by_loss
from sweeper.search.ranking.limits import rank_by_limits
from sweeper.search.ranking.pareto import is_on_front, other_costs
from sweeper.search.ranking.ranked_trial import RankedTrial, worse_than_any
from sweeper.search.trials import Context
from sweeper.spec.settings import Spec
from sweeper.store.records import TrialRecord

__all__ = ["RankedTrial", "as_reported", "is_on_front", "other_costs", "rank_trials", "worse_than_any"]


def rank_trials(spec: Spec, records: Sequence[TrialRecord], context: Context) -> list[RankedTrial]:
    """Returns the trials as the search ranks them, in the same order."""
    trials = as_reported(spec, records)
    trials = rank_flat_points_by_loss(spec, trials)
    return rank_by_limits(spec, trials, context)


def as_reported(spec: Spec, records: Sequence[TrialRecord]) -> list[RankedTrial]:
    """Returns the trials ranked by their scores alone, with no regard to flat metrics or limits."""
    return [RankedTrial(spec, record) for record in records]
