"""How many rows `auto` holds out of the training data."""

FEWEST_FOR_TEST = 1000  # rows


def auto_size(split: str, rows: int) -> float:
    if split == "eval":
        return min(max(rows / 10, min(100, rows / 5)), 1000)
    return min(rows / 20, 500) if rows >= FEWEST_FOR_TEST else 0
