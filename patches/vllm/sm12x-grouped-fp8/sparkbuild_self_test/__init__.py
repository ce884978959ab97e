"""Runs sparkbuild's kernels on the GPU, and compares each with a reference on the CPU."""
