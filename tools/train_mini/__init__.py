"""The recipe for the small checkpoints and adapters in bundled/."""
