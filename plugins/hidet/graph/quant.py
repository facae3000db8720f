"""Sets of quantisation rules, for `PassContext.add_quantize_rules`."""

from hidet_rewrite.quantize import default_patterns, dynamic_int8_patterns, int4_patterns

__all__ = ["default_patterns", "dynamic_int8_patterns", "int4_patterns"]
