"""Plan and build the cache kernels. This package runs in kpatch's process.

Planning starts no compiler. Only the functions in `build` do.
"""
