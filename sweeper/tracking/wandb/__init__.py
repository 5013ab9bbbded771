"""Copies a study from the store to W&B."""
