"""What `cuda_graph` gives."""

from hidet_cuda.graph import CudaGraph

__all__ = ["CudaGraph"]
