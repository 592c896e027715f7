"""Byte counts as people write them."""

import re

from auricle.errors import SetupError

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40


def parse_bytes(size: int | str) -> int:
    """`8GiB` and `8Gi` are binary, `8GB` and `8G` decimal, and a bare number counts bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise SetupError(f"{size!r} is not a size; write it like 8GiB or 500MB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_bytes(num_bytes: int) -> str:
    if num_bytes >= GiB:
        return f"{num_bytes / GiB:.2f} GiB"
    if num_bytes >= MiB:
        return f"{num_bytes / MiB:.0f} MiB"
    return f"{num_bytes / KiB:.0f} KiB" if num_bytes >= KiB else f"{num_bytes} bytes"
