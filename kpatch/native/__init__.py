"""Compile the C++, CUDA and HIP parts of diffs. The cache kernels share the toolchain."""
