"""Turns YAML into one frozen, typed and validated `Spec`."""

from sweeper.spec.loading import load_spec
from sweeper.spec.settings import Spec

__all__ = ["Spec", "load_spec"]
