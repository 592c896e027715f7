"""The optional parts of an installation."""

from importlib.util import find_spec

from auricle.errors import SetupError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise SetupError(
            f"This needs {missing[0]}, from Auricle's {extra} extra: in a checkout, pip install '.[{extra}]'."
        )
