"""This package finds files: in folders, on the hub, and in the catalog of released models."""
