"""Tells what can be known of a model or an adapter without loading it."""
