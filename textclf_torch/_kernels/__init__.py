"""The fast low-level code that the package shares: threads, text buffers and sparse matrices.

A "kernel" is a function that numba compiles to machine code. See `threads.kernel`.
"""
