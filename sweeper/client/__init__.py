"""The trial's end of the protocol, for the built-in trainer and for users' scripts."""
