"""The ways to run a routine: `replay` on PyTorch's kernels, `native` as machine code."""
