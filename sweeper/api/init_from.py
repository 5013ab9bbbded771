"""The name under which `cli/init.py` imports `write_converted`."""

from sweeper.api.init import write_converted

__all__ = ["write_converted"]
