"""What is known of a model or an adapter without loading it."""
