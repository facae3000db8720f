"""The record of the `register_command` hook."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from attrs import frozen


@frozen
class Command:
    """The subcommand `hidet NAME`. `configure` adds its arguments; `run` returns the exit status."""

    name: str
    help: str
    configure: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int]
    priority: int = 0
