"""Mixed models with one level of clusters."""
