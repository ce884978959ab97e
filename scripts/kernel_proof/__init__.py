"""Evidence that the patched kernels are right. `python -m kernel_proof` runs them on a GPU."""
