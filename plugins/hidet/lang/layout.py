"""Layouts: where each element of a tensor lies."""

from hidet_lang.layout import *
