"""GPUs. One text of kernels serves both OpenCL and CUDA, behind a few macros."""
