import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from tests.kernels.interpreter import start_interpreting

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(scope="package", autouse=True)
def _needs_triton():
    if not find_spec("triton"):
        pytest.skip("Triton is built for Linux only")


@pytest.fixture(scope="package")
def with_kernels():
    """Calls `function(device, *args)` where operations go to their twins: on a GPU, or in the interpreter."""
    if torch.cuda.is_available():
        yield lambda function, *args: function("cuda", *args)
        return
    with ProcessPoolExecutor(1, SPAWN, start_interpreting) as child:
        yield lambda function, *args: child.submit(function, "cpu", *args).result()


@pytest.fixture
def with_engine(with_kernels):
    """The same, but on a GPU each call has a new process, as an engine caps its process's memory."""
    if not torch.cuda.is_available():
        yield with_kernels
        return
    with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as children:
        yield lambda function, *args: children.submit(function, "cuda", *args).result()
