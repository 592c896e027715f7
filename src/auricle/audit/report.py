"""What an audit found. A list named `bytes_by_size` has one item for each of `Report.sizes`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from auricle.audit.growth import Growth
from auricle.audit.tracer import Site
from auricle.sizes import format_bytes


@dataclass(frozen=True)
class Source:
    """The live tensors that one operation on one line made."""

    op: str
    site: Site
    num_bytes: int
    count: int
    shape: tuple[int, ...]
    """Of the largest, as are `dtype` and the site's module."""
    dtype: str


@dataclass(frozen=True)
class Peak:
    size: int
    peak_bytes: int
    workspace_bytes: int
    """The peak of all but the tensors that the call returned."""
    op: str | None
    """The operation whose result reached the peak; None if nothing was allocated on this device."""
    site: Site | None
    largest: list[Source]
    """What most of the peak consists of."""


@dataclass(frozen=True)
class QuadraticLine:
    op: str
    site: Site
    bytes_by_size: list[int]


@dataclass(frozen=True)
class DeviceReport:
    device: str
    growth: Growth
    workspace_growth: Growth
    peaks: list[Peak]
    quadratic: list[QuadraticLine]
    """Listed however small they are beside the peak, which they will overtake."""


@dataclass(frozen=True)
class Retained:
    """Tensors that outlive the call, from one line, at paths that differ only in their numbers."""

    holder: str
    """The path, with `*` for the numbers if there are several."""
    paths: list[str]
    device: str
    op: str
    site: Site
    bytes_by_size: list[int]
    """After one call."""
    grows_with_size: bool
    piles_up: bool
    bytes_per_call: int
    """What each further call adds, at the smallest size that retains anything."""


@dataclass(frozen=True)
class Budget:
    num_bytes: int
    exceeded_at: list[int]
    """Those of the audit's sizes at which some device's peak is over the budget."""
    largest_size: int | None
    """It was traced, and fits. None if no size does."""
    limited_by: Literal["budget", "error", "search"]
    """The next size is over the budget, or the module refuses it, or it was not tried."""


@dataclass(frozen=True)
class Report:
    sizes: list[int]
    real: bool
    weight_bytes: int
    devices: list[DeviceReport]
    retained: list[Retained]
    budget: Budget | None
    timelines: dict[str, list[list[int]]] = field(repr=False)
    """For each device and size, the live bytes after each allocation and each free."""

    @property
    def faults(self) -> list[str]:
        """One sentence for each reason to fail the module."""
        faults = [self._describe(kept) for kept in self.retained if kept.grows_with_size or kept.piles_up]
        if self.budget and self.budget.exceeded_at:
            sizes = ", ".join(map(str, self.budget.exceeded_at))
            faults.append(
                f"The peak is over the budget of {format_bytes(self.budget.num_bytes)} at size {sizes}."
            )
        return faults

    def to_dict(self) -> dict[str, Any]:
        """For JSON."""
        fields = asdict(self)
        del fields["timelines"]
        return {"clean": not self.faults, "faults": self.faults, **fields}

    def _describe(self, kept: Retained) -> str:
        trends = []
        if kept.grows_with_size:
            trends.append(f"grows with size, to {format_bytes(kept.bytes_by_size[-1])} at {self.sizes[-1]}")
        if kept.piles_up:
            trends.append(f"piles up by {format_bytes(kept.bytes_per_call)} a call")
        return f"{kept.holder} keeps memory that {' and '.join(trends)} (made by {kept.site})."
