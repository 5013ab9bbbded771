"""The search's matrices are small, and the cores are for the trials."""

import contextlib
from collections.abc import Iterator

from threadpoolctl import threadpool_limits


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    import scipy.linalg  # noqa: F401 - it brings a BLAS of its own, and only one that is loaded can be limited

    with threadpool_limits(limits=1):
        yield
