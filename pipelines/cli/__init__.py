"""This package is the command line: its arguments, its help, its signals and its exit codes."""
