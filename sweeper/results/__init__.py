"""Judges and presents what the store holds. Nothing here writes to it."""
