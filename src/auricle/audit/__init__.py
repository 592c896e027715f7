"""What a PyTorch call holds in memory at its peak, and what it leaves behind.

usage = measure(lambda: module(x))     # usage.peak_bytes, .workspace_bytes, .retained_bytes

with fake_tensors():                   # the same at full size, with no memory, weights or GPU
    module, x = Encoder(config), torch.empty(1, 60_000, 80)
    usage = measure(lambda: module(x))
"""

from auricle.audit.fake import fake_tensors
from auricle.audit.tracer import Usage, measure

__all__ = ["Usage", "fake_tensors", "measure"]
