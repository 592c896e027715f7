"""What a PyTorch call holds in memory at its peak, and what it leaves behind.

assert_clean(build, sizes=[1_000, 10_000, 100_000])   # build(size) returns (module, args)

usage = measure(lambda: module(x))     # usage.peak_bytes, .workspace_bytes, .retained_bytes

with fake_tensors():                   # the same at full size, with no memory, weights or GPU
    module, x = Encoder(config), torch.empty(1, 60_000, 80)
    usage = measure(lambda: module(x))
"""

from auricle.audit.check import assert_clean, audit
from auricle.audit.fake import fake_tensors
from auricle.audit.report import Report
from auricle.audit.subject import AuditError
from auricle.audit.tracer import Usage, measure

__all__ = ["AuditError", "Report", "Usage", "assert_clean", "audit", "fake_tensors", "measure"]
