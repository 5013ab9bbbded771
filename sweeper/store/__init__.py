"""Studies, trials, curves and leases in SQL: our own tables, and Optuna's kept in step with them."""
