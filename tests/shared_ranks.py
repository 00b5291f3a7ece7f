"""The body of a session fixture that lends ranks to tests."""


def shared_ranks(kind):
    """Yields a function from a count to the one group of so many ranks, and closes all groups afterwards."""
    started = {}
    try:
        yield lambda count: started.setdefault(count, kind(count, timeout_seconds=180))
    finally:
        for group in started.values():
            group.close()
