"""This package makes every decision and refusal that needs no weights. It imports no model library."""
