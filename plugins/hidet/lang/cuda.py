"""CUDA in scripts."""

from hidet_lang.cuda import *
