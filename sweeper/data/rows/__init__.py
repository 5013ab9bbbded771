"""Turns the rows that readers yield into examples: which columns hold what, and what each row says."""
