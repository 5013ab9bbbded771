"""What to try next and what to stop. Pure functions of the spec and the trials so far."""
