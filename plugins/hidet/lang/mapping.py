"""Task mappings: which worker visits which points."""

from hidet_lang.mapping import *
