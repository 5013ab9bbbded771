"""A fair look at each variant. A larger model may start behind, so early scores must not settle between them."""

from collections.abc import Sequence

from sweeper.protocol.messages import OPEN_STATES, Params
from sweeper.search.limits import is_barred
from sweeper.search.trials import Context, Past
from sweeper.spec.budget import ROUNDING, Ledger
from sweeper.spec.settings import Spec
from sweeper.spec.variants import Variant

FAIR_SHARE = 2 / 3  # of a budget, the most that goes on those looks
MOST_TRIES = 3  # for a variant whose trials die
_SEEN = {*OPEN_STATES, "complete", "pruned"}


def open_variants(
    spec: Spec, trials: Sequence[Past], context: Context, fixed: Params, left: float, fair: bool = True
) -> list[Variant]:
    """Those that a new trial may be of, with so much `left` of the budget. If `fair`, one without a look, alone."""
    if not spec.has_variants:
        return spec.variants
    able = [each for each in spec.variants if context.can_run(each.key) and each.admits(fixed)]
    able = [
        each for each in able if each.key not in context.faults and context.size_of(each.key).weight <= left + ROUNDING
    ]
    states = {each.key: [trial.state for trial in trials if trial.variant == each.key] for each in able}
    unseen = [each for each in able if len(states[each.key]) < MOST_TRIES and not {*states[each.key]} & _SEEN]
    return sorted(unseen, key=lambda each: len(states[each.key]))[:1] * fair or able


def is_owed_a_look(spec: Spec, trial: Past, trials: Sequence[Past], context: Context) -> bool:
    """Whether it is its variant's furthest, and none has got far enough to be judged against the other variants."""
    if not spec.has_variants or len(variants := spec.variants) == 1:
        return False
    ledger = Ledger(spec.sweep.budget, trials)
    whole = sum(context.size_of(each.key).weight for each in variants)
    depth = min(1.0, FAIR_SHARE * (ledger.trained + ledger.left()) / whole)
    own = [each for each in trials if each.variant == trial.variant and each.state in _SEEN]
    own = [each for each in own if each.state == "complete" or not is_barred(spec, each)]
    if is_barred(spec, trial):
        return False
    if any(each.state == "complete" or each.progress >= depth - ROUNDING for each in own):
        return False
    return trial.number == max((each for each in own if each.state != "pruned"), key=lambda each: each.progress).number
