"""Threaded, vectorised numba kernels. Nothing here imports torch until it is launched."""
