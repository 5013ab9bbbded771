"""Reward functions, written as for TRL's GRPOTrainer. Each returns a number for each answer, and higher is better."""

LONG = 32  # tokens


def brief(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    """Gives nearly 1 to a very short answer, and 0 to a long one."""
    return [max(0.0, 1 - len(ids) / LONG) for ids in completion_ids]
