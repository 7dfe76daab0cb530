"""This package keeps the cache folder: its entries, their checksums and their eviction."""
