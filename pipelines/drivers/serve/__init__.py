"""`pipeline=serve` feeds one session from a queue that HTTP fills."""
