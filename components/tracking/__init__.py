"""Progress, metrics, loggers and the sweep report."""
