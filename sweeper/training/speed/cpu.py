"""What makes training faster on the CPU alone. It changes no number."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, which must then zero them again for the next step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_MMAP_MAX, 0)
