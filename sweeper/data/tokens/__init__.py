"""Turns examples into tokens and targets, and keeps them on disk."""
