"""Small modules to audit. An input is `size` floats, so a tensor like it has 4 * size bytes."""

import torch
from torch import nn

SIZES = [100, 1_000, 10_000]


class Toy(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.step = forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def toy(forward, **makers):
    """A function to audit. `forward(module, x)` is the module's code; each maker gives it an attribute."""
    return lambda size: (
        Toy(forward, **{name: make() for name, make in makers.items()}).eval(),
        torch.ones(size),
    )
