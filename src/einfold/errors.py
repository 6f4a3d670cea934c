"""The one exception that is einfold's own. Bad input raises ValueError, TypeError or MemoryError, as in NumPy."""


class CudaError(RuntimeError):
    """The CUDA driver or compiler failed, or is not installed."""
