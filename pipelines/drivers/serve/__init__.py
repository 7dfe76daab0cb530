"""`pipeline=serve`: one session, fed from a queue that HTTP fills."""
