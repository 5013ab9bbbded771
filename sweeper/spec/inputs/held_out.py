"""Decides how many rows `auto` holds out of the training data."""

FEWEST_FOR_TEST = 1000  # rows
EVAL_IS_NEEDED = (
    "data.eval cannot be null. Trials are ranked on rows that they did not train on: without those, the winner would "
    "be the trial that memorised the most.\n"
    "  Leave data.eval out to have a share held out, or give a file or a fraction such as 0.05."
)


def auto_size(split: str, rows: int) -> float:
    """Returns how many of so many rows go to the `eval` or the `test` split."""
    if split == "eval":
        return min(max(rows / 10, min(100, rows / 5)), 1000)
    if rows < FEWEST_FOR_TEST:
        return 0
    return min(rows / 20, 500)
