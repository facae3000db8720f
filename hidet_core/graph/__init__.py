"""Operators, graphs and modules, and their lowering to a Plan."""
