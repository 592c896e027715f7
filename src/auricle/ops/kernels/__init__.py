"""Triton twins of the operations in `auricle.ops`, under the same module and function names.

Triton compiles a kernel anew for each value of a `tl.constexpr`, and for whether an integer is 1 and whether
an integer or an address is a multiple of 16. So constants here follow from the model alone, and whatever
varies between calls is named in `do_not_specialize`: after warm-up nothing is left to compile.
"""
