"""Where files are: folders, the hub, and the catalog of released models."""
