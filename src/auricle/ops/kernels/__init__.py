"""Triton twins of the operations in `auricle.ops`, under the same module and function names."""
