"""Checks for the authors of plugins. Each raises AssertionError on a wrong result, and needs no test framework.

They change the process's plugins while they build, so do not call them from several threads at once.
"""

from hidet.testing.backends import BACKEND_CASES, check_backend
from hidet.testing.operators import check_operator
from hidet.testing.rules import check_rule
from hidet.testing.schedules import check_schedule

__all__ = ["BACKEND_CASES", "check_backend", "check_operator", "check_rule", "check_schedule"]
