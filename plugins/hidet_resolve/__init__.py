"""Resolve rules: composite operators into simpler ones, which have schedules or fuse better."""

from hidet_core import Operator, ResolveRule, hookimpl


@hookimpl
def register_resolve_rule() -> list[tuple[type[Operator], ResolveRule]]:
    from hidet_resolve import quantized, rules  # noqa: PLC0415 - running a saved graph needs no operator

    return [*rules.RULES, *quantized.RULES]
