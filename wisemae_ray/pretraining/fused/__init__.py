"""The transformer blocks as Triton kernels, replayed from CUDA graphs. Imported only on a GPU."""
