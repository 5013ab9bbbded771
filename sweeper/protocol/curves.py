"""The names under which a `grpo` trial reports each step's sampled answers, beside its `train_loss`."""

REWARD = "train/reward"  # the mean of the weighted sum
NO_SIGNAL = "train/no_signal"  # the share of the groups whose answers all have the same reward
ANSWER_LENGTH = "train/answer_length"  # in tokens
CUT_OFF = "train/cut_off"  # the share of the answers that reached `max_new_tokens`
ENTROPY = "train/entropy"  # for each token, in nats
KL = "train/kl"  # the divergence from the untuned model, for each token


def of_reward(name: str) -> str:
    return f"train/rewards/{name}"


def names(rewards: list[str]) -> list[str]:
    """Returns all of them, in the order in which they are shown."""
    return [REWARD, *map(of_reward, rewards), NO_SIGNAL, ANSWER_LENGTH, CUT_OFF, ENTROPY, KL]
