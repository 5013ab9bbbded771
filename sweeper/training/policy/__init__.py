"""How `grpo` takes a step: it samples groups of answers, has them rewarded, and learns from their differences."""
