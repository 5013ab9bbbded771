"""Scores preference pairs by how much likelier tuning has made the chosen answer than the rejected one."""

import numpy as np


def preference_scores(losses: np.ndarray, untuned: np.ndarray) -> dict[str, list[float]]:
    """Takes a row for each pair, which begins with the summed losses of its chosen and its rejected answer."""
    gains = untuned - losses
    margins = gains[:, 0] - gains[:, 1]
    is_right = (np.sign(margins) + 1) / 2  # a tie counts half
    return {"preference_accuracy": is_right.tolist(), "preference_margin": margins.tolist()}
