"""The ways to feed a session: one job, a sweep, the exact run and the doctor."""
