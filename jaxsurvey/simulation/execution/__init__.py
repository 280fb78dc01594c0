"""Compile a study and compute its partitions on threads, GPUs or a Dask cluster."""
