"""A driver feeds jobs to a session: a single one, a sweep, a search, the doctor's or the server's."""
