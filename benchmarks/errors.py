"""Why a benchmark stopped."""


class BenchmarkError(Exception):
    """The message is complete, so it is shown without a traceback."""


class DownloadError(BenchmarkError):
    """A model is not in the local cache, and cannot be fetched."""
