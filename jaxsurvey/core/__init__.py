"""Numerical tools that know nothing of surveys."""
