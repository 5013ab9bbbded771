"""A fair look at each variant. A larger model may start behind, so early scores must not settle between them."""

from collections.abc import Sequence

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search.budget import Purse
from sweeper.search.limits import is_barred
from sweeper.search.trials import Context, Past
from sweeper.spec.budget import ROUNDING, Ledger
from sweeper.spec.settings import Spec
from sweeper.spec.variants import Variant

FAIR_SHARE = 2 / 3  # of a budget, the most that goes on those looks
MOST_TRIES = 3  # for a variant whose trials die
_SEEN = {*OPEN_STATES, "complete", "pruned"}


def open_variants(
    spec: Spec, trials: Sequence[Past], context: Context, fixed: Params, *, within_budget: bool, fair: bool = True
) -> list[Variant]:
    """Returns those that a new trial with the `fixed` values may be of. If `fair`, one without a look, alone."""
    if spec.is_plain:  # there is nothing to choose, and whether any trial starts is for the budget to say
        return list(spec.variants)
    able = [variant for variant in spec.variants if context.can_run(variant.key) and variant.admits(fixed)]
    able = [variant for variant in able if variant.key not in context.faults]
    if within_budget:
        left = Purse(spec, trials, context).for_a_new_trial
        able = [variant for variant in able if context.size_of(variant.key).weight <= left + ROUNDING]
    if fair and (unseen := _least_tried_without_a_look(able, trials)):
        return [unseen]
    return able


def _least_tried_without_a_look(variants: Sequence[Variant], trials: Sequence[Past]) -> Variant | None:
    unseen = []
    for variant in variants:
        states = [trial.state for trial in trials if trial.variant == variant.key]
        if len(states) < MOST_TRIES and _SEEN.isdisjoint(states):
            unseen.append((len(states), variant))
    if not unseen:
        return None
    return min(unseen, key=lambda pair: pair[0])[1]


def is_owed_a_look(spec: Spec, trial: Past, trials: Sequence[Past], context: Context) -> bool:
    """Whether it is its variant's furthest, and none has got far enough to be judged against the other variants."""
    if len(spec.variants) == 1:
        return False
    ledger = Ledger(spec.sweep.budget, trials)
    whole = sum(context.size_of(variant.key).weight for variant in spec.variants)
    depth = min(1.0, FAIR_SHARE * (ledger.trained + ledger.left()) / whole)
    own = [each for each in trials if each.variant == trial.variant and each.state in _SEEN]
    own = [each for each in own if each.state == "complete" or not is_barred(spec, each)]
    if is_barred(spec, trial):
        return False
    if any(each.state == "complete" or each.progress >= depth - ROUNDING for each in own):
        return False
    return trial.number == max((each for each in own if each.state != "pruned"), key=lambda each: each.progress).number
