"""Writes a winner's folder and card. It is not named `export`, since `sweeper.export` is the public function."""
