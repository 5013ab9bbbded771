"""The reward function of gsm8k_grpo.yaml, written as for TRL's GRPOTrainer."""


def boxed(completions: list[list[dict[str, str]]], **kwargs: object) -> list[float]:
    """Gives 1 to an answer with exactly one box. Several would let a model hedge."""
    return [float(messages[-1]["content"].count("\\boxed{") == 1) for messages in completions]
