"""Empirical best prediction of poverty indicators from a sample and a census."""
