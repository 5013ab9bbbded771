"""`sampler: auto` and `pruner: auto`: most trials are short probes, and a few run long.

The first trial runs to its end. While no trial's score has clearly worsened, early ranks are trusted: probes stop by
their second evaluation, and the last trials go back to the best of them and run long. Once one has, or where
going back is impossible, a forecast of the curves decides, within a ration of compute.

No trial waits for another, so this works with any number in flight, and with scripts, which cannot pause. It keeps no
state: all is derived from the trials.
"""
