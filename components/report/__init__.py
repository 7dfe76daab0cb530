"""This package draws a sweep's conclusions from its runs, and writes the CSV files and the report page."""
