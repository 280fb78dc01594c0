"""Convert the tables of a small area analysis to arrays and labels."""
