"""Area proportions from a small survey's outcome, imputed into a large survey."""
