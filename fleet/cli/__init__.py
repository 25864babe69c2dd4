"""The `fleet` command."""

from fleet.cli.app import main

__all__ = ["main"]
