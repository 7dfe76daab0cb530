"""This package says what a file's bytes mean: headers, names, layouts and stored quantizations."""
