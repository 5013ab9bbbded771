"""Files and Hub datasets to examples to tokens, cached by fingerprint."""
