"""What torch_xla does during a block of code."""

from contextlib import contextmanager


@contextmanager
def recorded():
    """Yields a dict, which afterwards holds each kind of activity that occurred, and how often.

    A launch is counted by its look into the cache of programs, which the calling thread makes. torch_xla's own
    ExecuteTime is written by a callback that can still be to come after `sync(wait=True)`.
    """
    from torch_xla.debug import metrics

    activity = {}
    metrics.clear_all()
    yield activity
    cached, compiled = (metrics.counter_value(name) or 0 for name in ("CachedCompile", "UncachedCompile"))
    counts = {
        "executions": cached + compiled,
        "compiles": compiled,
        "read_backs": (metrics.metric_data("TransferFromDeviceTime") or [0])[0],
        "fallbacks": metrics.executed_fallback_ops(),
    }
    activity |= {kind: count for kind, count in counts.items() if count}
