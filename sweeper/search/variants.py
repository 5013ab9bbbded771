"""A fair look at each variant. A larger model may start behind, so early scores must not settle between them."""

from collections.abc import Sequence

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search.budget import ROUNDING, Ledger, RemainingBudget
from sweeper.search.ranking import RankedTrial
from sweeper.search.trials import Context
from sweeper.spec.settings import Spec
from sweeper.spec.variants import Variant

FAIR_SHARE = 2 / 3  # of a budget, the most that goes on those looks
MOST_TRIES = 3  # for a variant whose trials die
_GIVES_A_LOOK = {*OPEN_STATES, "complete", "pruned"}


def open_variants(
    spec: Spec, trials: Sequence[RankedTrial], context: Context, fixed: Params, *, within_budget: bool
) -> list[Variant]:
    """Returns the variants that a new trial with the `fixed` values may be of."""
    if spec.is_plain:  # there is nothing to choose, and whether any trial starts is for the budget to say
        return list(spec.variants)
    able = [variant for variant in spec.variants if context.can_run(variant.key) and variant.admits(fixed)]
    able = [variant for variant in able if variant.key not in context.faults]
    if within_budget:
        most = RemainingBudget(spec, trials, context).most_for_a_new_trial()
        able = [variant for variant in able if context.size_of(variant.key).weight <= most + ROUNDING]
    return able


def whose_turn(variants: Sequence[Variant], trials: Sequence[RankedTrial]) -> list[Variant]:
    """Returns the least tried of the variants that have had no look, alone. Once all have had one, it returns all."""
    if len(variants) == 1:
        return list(variants)
    tries = {}
    for variant in variants:
        states = [trial.state for trial in trials if trial.variant == variant.key]
        if len(states) < MOST_TRIES and _GIVES_A_LOOK.isdisjoint(states):
            tries[variant.key] = len(states)
    unseen = [variant for variant in variants if variant.key in tries]
    if not unseen:
        return list(variants)
    return [min(unseen, key=lambda variant: tries[variant.key])]


def is_owed_a_look(spec: Spec, trial: RankedTrial, trials: Sequence[RankedTrial], context: Context) -> bool:
    """Tells whether it is its variant's furthest, and none has got far enough to be judged against other variants."""
    if len(spec.variants) == 1 or trial.is_barred:
        return False
    depth = _depth_of_a_look(spec, trials, context)
    candidates = []
    for sibling in trials:
        if sibling.variant != trial.variant or sibling.state not in _GIVES_A_LOOK:
            continue
        if sibling.state == "complete":
            return False
        if sibling.is_barred:
            continue
        if sibling.progress >= depth - ROUNDING:
            return False
        if sibling.is_open:
            candidates.append(sibling)
    return trial.number == max(candidates, key=lambda sibling: sibling.progress).number


def _depth_of_a_look(spec: Spec, trials: Sequence[RankedTrial], context: Context) -> float:
    """Returns how far the budget lets one trial of every variant go."""
    ledger = Ledger(spec.sweep.budget, [trial.record for trial in trials])
    one_of_every_variant = sum(context.size_of(variant.key).weight for variant in spec.variants)
    return min(1.0, FAIR_SHARE * (ledger.trained + ledger.left()) / one_of_every_variant)
