"""What makes training faster on the CPU alone. It changes no number."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_is_keeping = False


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, which must then zero them again for the next step."""
    global _is_keeping
    if _is_keeping := platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)
        keep_large_blocks(True)


def keep_large_blocks(keep: bool) -> None:
    """Not while a loss is computed in chunks: small blocks settle between them, and the heap would grow with each."""
    if _is_keeping:
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0 if keep else 2**16)
