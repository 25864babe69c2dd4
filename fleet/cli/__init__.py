"""The `fleet` command."""

from fleet.cli.app import main
