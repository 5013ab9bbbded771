"""`sampler: auto` and `pruner: auto`: each stretch of training goes where it is expected to gain most for its cost.

One forecast of all learning curves values every choice alike: a new point, a parked trial, or the trial that has just
been evaluated. It keeps no state: all is derived from the trials.
"""
