"""`printf`. Its format is checked against its arguments while translating, since C would not survive a mistake."""

import re
from typing import Any

from hidet_core import HidetTypeError, HidetValueError
from hidet_core.ir import Expr, cast, float64, int32, int64, uint64
from hidet_lang.builder import current
from hidet_lang.statements import Print

_CONVERSION = re.compile(r"%(?:%|([-+ #0]*\d*(?:\.\d+)?)(?:hh?|ll?|z)?(.?))", re.DOTALL)
# What C is given for each conversion. Any width in the format, such as that of %ld, is replaced.
_TYPES = {"c": int32} | dict.fromkeys("di", int64) | dict.fromkeys("uoxX", uint64) | dict.fromkeys("fFeEgGaA", float64)


def _converted(value: Any, letter: str) -> Expr:
    wanted = _TYPES[letter]
    if isinstance(value, Expr):
        kind = value.dtype
        fits = kind.lanes == 1 and kind.kind != "address" and (wanted.is_float() or not kind.is_float())
    else:
        fits = isinstance(value, int) or (isinstance(value, float) and wanted.is_float())
    if not fits:
        raise HidetTypeError(
            f"printf's %{letter} takes one {'number' if wanted.is_float() else 'integer'}, not {value!r}"
        )
    if isinstance(value, Expr) and wanted is uint64 and value.dtype.kind == "int":
        value = cast(value, f"u{value.dtype.name}")  # so that a negative number keeps its own width
    return cast(value, wanted)


def printf(format_string: str, *args: Any) -> None:
    """Print at run time, as C does. `%s` takes a Python string; the other conversions take any scalar of their kind."""
    if not isinstance(format_string, str):
        raise HidetTypeError(f"the format of printf must be a string, not {format_string!r}")
    wanted = sum(found[0] != "%%" for found in _CONVERSION.finditer(format_string))
    if wanted != len(args):
        raise HidetValueError(f"the format {format_string!r} takes {wanted} values, not {len(args)}")
    given, values = iter(args), []

    def convert(found: re.Match[str]) -> str:
        flags, letter = found.groups()
        if found[0] == "%%":
            return "%%"
        value = next(given)
        if letter == "s":
            if not isinstance(value, str):
                raise HidetTypeError(f"printf's %s takes a Python string, not {value!r}")
            return (f"%{flags}s" % value).replace("%", "%%")
        if letter not in _TYPES:
            raise HidetValueError(f"printf has no conversion {found[0]!r}")
        values.append(_converted(value, letter))
        return f"%{flags}{'ll' if _TYPES[letter] in (int64, uint64) else ''}{letter}"

    text = _CONVERSION.sub(convert, format_string)
    if "\0" in text:
        raise HidetValueError("printf cannot print a null character")
    current().emit(Print(text, tuple(values)))
