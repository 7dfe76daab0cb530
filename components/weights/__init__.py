"""Finding, reading, naming, adapting and caching checkpoints."""
