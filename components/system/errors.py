"""These failures are the user's to fix. Each message names the cause and the way out; anything else is a bug."""


class H3Error(Exception):
    kind: str
    exit_code: int


class RequestError(H3Error):
    """The request, the config or a file is wrong."""

    kind = "request"
    exit_code = 2


class ResourceError(H3Error):
    """Weights, a package, a device, memory or disk space are missing."""

    kind = "resource"
    exit_code = 3


class DamagedError(ResourceError):
    """A file in the cache is not as it was written. Whoever reads it makes it again."""


class NumericError(H3Error):
    """A result holds NaN or Inf."""

    kind = "numeric"
    exit_code = 4


class Cancelled(KeyboardInterrupt):
    """A signal stopped the job. Without a signal's number, the caller's event did."""

    def __init__(self, signal_number: int | None = None) -> None:
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether an error means too little memory. PyTorch's CPU allocator, pinning and NCCL raise RuntimeError."""
    marks = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(m in str(error) for m in marks))
