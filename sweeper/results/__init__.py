"""Ranking and presentation of what the store holds. Reads only."""
