"""Opening a study: resolve the spec, pin the model, prepare the data, check its identity."""
