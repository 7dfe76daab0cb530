"""Tells the user and the loggers how a job is going."""
