"""A driver's lease on a study."""

from dataclasses import dataclass

from sweeper.store.records.document import Document


@dataclass
class DriverRecord(Document, keys="id host machine pid born expires stop_requested job store_file folder"):
    id: str
    host: str
    machine: str  # the boot and the pid namespace: where `pid` means something
    pid: int
    born: float  # seconds from boot to the process's start, which tells a reused pid
    expires: float = 0.0  # by the database's clock
    stop_requested: bool = False
    job: str | None = None  # the cluster's job, and how often it had been requeued: 1234/0
    store_file: str | None = None  # the SQLite file that it opened
    folder: str | None = None  # the study's, in the copy of the project that it works in
