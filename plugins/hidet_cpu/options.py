"""The back end's settings."""

from hidet_core import Option


def _command(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ValueError("a command")
    return value


CC = Option("cc", None, "The C compiler's command; None looks on PATH", parse=_command, env="CC", chooses_code=True)
