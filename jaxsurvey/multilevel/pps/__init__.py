"""Bayesian prediction from PPS samples, with sizes known only in the sample."""
