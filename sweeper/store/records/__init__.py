"""What is stored, as typed records. A study, a trial and a driver are each one JSON document."""

from sweeper.store.records.driver import DriverRecord
from sweeper.store.records.results import Confirmation, Finalist, HeldOutScores
from sweeper.store.records.study import StudyRecord, VariantRecord
from sweeper.store.records.trial import Point, TrialRecord

__all__ = [
    "Confirmation", "DriverRecord", "Finalist", "HeldOutScores", "Point", "StudyRecord", "TrialRecord", "VariantRecord",
]  # fmt: skip
