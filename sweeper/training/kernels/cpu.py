"""What makes training faster on the CPU alone. It changes no number."""

import ctypes
import platform

# The numbers of `mallopt`'s parameters.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_is_keeping = False


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's activations back to the kernel, which would zero them for the next."""
    global _is_keeping
    _is_keeping = platform.libc_ver()[0] == "glibc"
    if _is_keeping:
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)
        keep_large_blocks(True)


def keep_large_blocks(keep: bool) -> None:
    """Says whether large blocks come from the heap too.

    They must not while a loss is computed in chunks: small blocks settle between them, and the heap grows with each.
    """
    if _is_keeping:
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0 if keep else 2**16)
