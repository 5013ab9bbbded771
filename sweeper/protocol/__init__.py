"""How driver and trial talk: through files, in a folder for each attempt at a trial.

The driver writes a request and its decisions there; the trial appends events. Neither ever rewrites the other's files,
so either may die at any moment.
"""
