"""What is left of a study's budget, and whether work may start or go on. Amounts are in full trials."""

from sweeper.search.budget.device_time import SPENT, stops_for_time
from sweeper.search.budget.exemptions import is_owed_its_end, is_wanted
from sweeper.search.budget.ledger import ROUNDING, Ledger
from sweeper.search.budget.progress import has_room, is_finished, planned, seconds_left, spending, work_ahead
from sweeper.search.budget.remaining import RemainingBudget, is_rationed, most_parked

__all__ = [
    "ROUNDING", "SPENT", "Ledger", "RemainingBudget", "has_room", "is_finished", "is_owed_its_end", "is_rationed",
    "is_wanted", "most_parked", "planned", "seconds_left", "spending", "stops_for_time", "work_ahead",
]  # fmt: skip
