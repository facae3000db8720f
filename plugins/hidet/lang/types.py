"""The types of scripts."""

from hidet_lang.types import *
