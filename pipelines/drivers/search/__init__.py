"""`pipeline=search` looks for the best lossy settings within a budget of distance or of time."""
