"""SIMD kernels for the update rules, norms, copies and products. They use no Python objects."""
