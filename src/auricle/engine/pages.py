"""Which pages of the pool are free."""

_FREE = b"\x01"


class PagePool:
    """Hands out the lowest consecutive pages it can: a CPU attends to those in place, and the pages above
    are never touched, so they take no memory."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.num_free = num_pages
        self._state = bytearray(_FREE * num_pages)

    def take(self, count: int) -> list[int]:
        if count > self.num_free:
            raise ValueError(f"{count} pages wanted, {self.num_free} free.")
        page = max(self._state.find(_FREE * count), 0)
        pages = []
        for _ in range(count):
            page = self._state.index(_FREE, page)
            self._state[page] = 0
            pages.append(page)
        self.num_free -= count
        return pages

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            self._state[page] = 1
        self.num_free += len(pages)
