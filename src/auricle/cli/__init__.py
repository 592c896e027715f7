"""The command line: one small module a command. Whatever is slow to import is imported inside the command."""

from auricle.cli.app import main

__all__ = ["main"]
