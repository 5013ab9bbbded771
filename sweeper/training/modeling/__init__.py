"""Loads the base model, and chooses what in it trains."""
