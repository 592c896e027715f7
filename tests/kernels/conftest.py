import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest
import torch

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(scope="package", autouse=True)
def _needs_triton():
    if not find_spec("triton"):
        pytest.skip("Triton is built for Linux only")


def _start_interpreting():
    """Runs before the child imports Triton or Auricle, which both read the variable once."""
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)

    import triton
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        patch_tensor = interpreter._patch_lang_tensor

        def patch_index_too(tensor, scope):
            """This release takes int() of a one-element array for a loop's bound, which NumPy 2.4 refuses."""
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        interpreter._patch_lang_tensor = patch_index_too


@pytest.fixture(scope="package")
def with_kernels():
    """Calls `function(device, *args)` where operations go to their twins: on a GPU, or in the interpreter."""
    if torch.cuda.is_available():
        yield lambda function, *args: function("cuda", *args)
        return
    with ProcessPoolExecutor(1, SPAWN, _start_interpreting) as child:
        yield lambda function, *args: child.submit(function, "cpu", *args).result()


@pytest.fixture
def with_engine(with_kernels):
    """The same, but on a GPU each call has a new process, as an engine caps its process's memory."""
    if not torch.cuda.is_available():
        yield with_kernels
        return
    with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as children:
        yield lambda function, *args: children.submit(function, "cuda", *args).result()
