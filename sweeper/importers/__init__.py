"""Other tools' configs as sweeper's settings. `detection` says whose a file is, and each tool has a module."""
