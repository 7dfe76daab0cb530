"""This package converts a transformer: it merges its adapters, quantizes it, and tabulates its AdaLN weights."""
