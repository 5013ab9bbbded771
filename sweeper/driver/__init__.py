"""The loop: ask, launch, listen, decide, tell. The only code that starts workers."""
