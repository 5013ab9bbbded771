"""Sorts a rank's exception into the kinds that the driver treats differently."""

import errno
import re

from sweeper.errors import ScorerChanged, ScorerFailed, SweeperError, redact
from sweeper.protocol.messages import FailureKind

_MEMORY = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|ALLOC_FAILED|bad_alloc"
    r"|dispatched on the CPU or the disk|offloaded to the disk",  # of layers that do not fit on the GPUs
    re.I,
)
# torch.save reports a full disk only as a stream that stopped short.
_DISK = re.compile(r"no space left|disk quota exceeded|file write failed|unexpected pos \d+ vs", re.I)


class DamagedCheckpoint(SweeperError):
    """The trial must start over."""


class Diverged(Exception):
    """Ends a trial as diverged. It is a result, and no failure of the rank."""


def kind_of(error: BaseException) -> FailureKind:
    if isinstance(error, ScorerFailed):  # whatever its traceback says of memory
        return "scorer_failed"
    if isinstance(error, ScorerChanged):
        return "scorer_changed"
    if isinstance(error, DamagedCheckpoint):
        return "checkpoint"
    if _is_full_disk(error):
        return "disk"
    if isinstance(error, MemoryError) or _MEMORY.search(str(error)):
        return "memory"
    cause = error.__cause__ or error.__context__
    if cause is None:
        return "error"
    return kind_of(cause)


def _is_full_disk(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or bool(_DISK.search(str(error)))


def summary_of(error: BaseException) -> str:
    text = str(error)
    if not isinstance(error, SweeperError):
        text = f"{type(error).__name__}: {text}"
    return redact(text)[:2000]
