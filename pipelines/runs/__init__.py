"""This package keeps a run's folder, its record and its identity, and replays it."""
