"""Scores finished models on rows that came later. It is not named `evaluate`, since that is the public function."""
