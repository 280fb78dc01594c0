"""The output directory: its manifest, its partitions and their checksums."""
