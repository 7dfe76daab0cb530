"""This package measures finished clips."""
