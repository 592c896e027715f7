"""Sets Triton's interpreter up, in a process that has imported neither Triton nor Auricle."""

import os

import numpy as np
import torch


def start_interpreting():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)

    import triton
    from triton.runtime import interpreter

    _check_addresses(interpreter)
    _multiply_bfloat16(interpreter)
    if triton.__version__.startswith("3.6."):
        _allow_loop_bounds(interpreter)


def _check_addresses(interpreter):
    """Fails a load or a store outside the launch's tensors, as compute-sanitizer does on a card."""
    extents = []
    run = interpreter.InterpretedFunction.run

    def run_within(kernel, *args, **kwargs):
        storages = [arg.untyped_storage() for arg in args if isinstance(arg, torch.Tensor)]
        extents[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        return run(kernel, *args, **kwargs)

    def checked(access, mask_index):
        def check(builder, pointers, *args, **kwargs):
            if (used := pointers.data[args[mask_index].data.astype(bool)]).size:
                low, high = used.min(), used.max()
                assert any(start <= low and high < stop for start, stop in extents), "out of bounds"
            return access(builder, pointers, *args, **kwargs)

        return check

    builder = interpreter.InterpreterBuilder
    interpreter.InterpretedFunction.run = run_within
    builder.create_masked_load = checked(builder.create_masked_load, 0)
    builder.create_masked_store = checked(builder.create_masked_store, 1)


def _multiply_bfloat16(interpreter):
    """The interpreter keeps bfloat16 as its bits, and would multiply those as integers."""
    tl, dot = interpreter.tl, interpreter.InterpreterBuilder.create_dot

    def widened(block):
        if block.data.dtype != np.uint16:
            return block
        return interpreter.TensorHandle((block.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def create_dot(builder, left, right, *args):
        return dot(builder, widened(left), widened(right), *args)

    interpreter.InterpreterBuilder.create_dot = create_dot


def _allow_loop_bounds(interpreter):
    """This release takes int() of a one-element array for a loop's bound, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index_too
