"""This package checks prompts against the form that H3 was trained on, and rewrites plain ones."""
