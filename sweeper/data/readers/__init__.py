"""Files and Hub datasets to rows: one module for each kind of file."""
