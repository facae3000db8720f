"""Targets, back ends, schedules, the cache and memory planning."""
