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
    pass


def kind_of(error: BaseException) -> FailureKind:
    if isinstance(error, ScorerFailed | ScorerChanged):  # whatever its traceback says of memory
        return "scorer_failed" if isinstance(error, ScorerFailed) else "scorer_changed"
    if isinstance(error, DamagedCheckpoint):
        return "checkpoint"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _DISK.search(str(error)):
        return "disk"
    if isinstance(error, MemoryError) or _MEMORY.search(str(error)):
        return "memory"
    cause = error.__cause__ or error.__context__
    return kind_of(cause) if cause else "error"


def summary_of(error: BaseException) -> str:
    text = str(error) if isinstance(error, SweeperError) else f"{type(error).__name__}: {error}"
    return redact(text)[:2000]
