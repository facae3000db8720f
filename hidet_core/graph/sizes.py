"""Symbols that get their values while a graph runs, and the way back from each to the operator that gives it one."""

import itertools
import weakref
from collections.abc import Iterable

from hidet_core.ir.expr import ExprLike, Symbol
from hidet_core.ir.traverse import symbols_in
from hidet_core.tensor.tensor import Tensor

_PREFIX = "<size "

_numbers = itertools.count()
# Plans and the simplifier's caches keep symbols for long, and must not keep a graph's weights with them.
_deciders: weakref.WeakKeyDictionary[Symbol, weakref.ref[Tensor] | None] = weakref.WeakKeyDictionary()
_unclaimed: dict[Symbol, Tensor] = {}


def new_size() -> Symbol:
    symbol = Symbol(f"{_PREFIX}{next(_numbers)}>")
    _deciders[symbol] = None
    return symbol


def is_late(symbol: Symbol) -> bool:
    """Whether a run gives the symbol its value, and not the input shapes."""
    return symbol.name.startswith(_PREFIX)


def late_sizes(values: Iterable[ExprLike]) -> list[Symbol]:
    return list(filter(is_late, symbols_in(values)))


def any_late() -> bool:
    """False if no operator can be using such a symbol."""
    return bool(_deciders)


def declare(symbols: Iterable[Symbol], decider: Tensor, *, hold: bool) -> None:
    """`decider` comes from the operator that binds `symbols`. With `hold`, it lives until a graph `claim`s them."""
    for symbol in symbols:
        _deciders[symbol] = weakref.ref(decider)
        if hold:
            _unclaimed[symbol] = decider


def claim(symbols: Iterable[Symbol]) -> None:
    for symbol in symbols:
        _unclaimed.pop(symbol, None)


def decider_of(symbol: Symbol) -> Tensor | None:
    found = _deciders.get(symbol)
    return None if found is None else found()
