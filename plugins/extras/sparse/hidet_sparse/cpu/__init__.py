"""The CPU schedules. None lets the number of threads change a bit of its result."""

from hidet_sparse.cpu import convolution, packing, pooling, search, sorting

SCHEDULES = [
    sorting.BOX,
    sorting.SORT,
    sorting.INVERSE,
    search.SCHEDULE,
    packing.SCHEDULE,
    convolution.SCHEDULE,
    pooling.SCHEDULE,
]
