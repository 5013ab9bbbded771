"""Work that needs torch and is not a trial."""
