"""The functions that `conf/pipeline/*.yaml` wires together. Importing them loads no model library."""
