"""A share of the plan that requests reserve before they use it."""

from types import TracebackType
from typing import Self

from auricle.errors import Overloaded, TooLarge
from auricle.sizes import format_bytes


class Budget:
    """Counts bytes. Not thread-safe: it belongs to the event loop."""

    def __init__(self, name: str, total_bytes: int) -> None:
        self.name = name
        self.total_bytes = total_bytes
        self.used_bytes = 0

    def reserve(self, num_bytes: int = 0) -> "Reservation":
        reservation = Reservation(self)
        reservation.resize(num_bytes)
        return reservation


class Reservation:
    """Bytes held until `release`, or the end of a `with` block."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.num_bytes = 0

    def resize(self, num_bytes: int) -> None:
        """Never waits: holders that waited to grow could wait for each other."""
        budget = self._budget
        if num_bytes > budget.total_bytes:
            raise TooLarge(
                f"This request needs {format_bytes(num_bytes)} of {budget.name}, "
                f"and the plan has {format_bytes(budget.total_bytes)}."
            )
        if budget.used_bytes - self.num_bytes + num_bytes > budget.total_bytes:
            raise Overloaded(f"Other requests are using the planned {budget.name}; try again shortly.")
        budget.used_bytes += num_bytes - self.num_bytes
        self.num_bytes = num_bytes

    def release(self) -> None:
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.release()
