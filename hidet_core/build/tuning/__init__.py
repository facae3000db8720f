"""The tuner. `tuner.py` is the search, from top to bottom; docs/tuning.md is the manual.

candidates    what may run a kernel              lab        a result: from the records, or by a trial
probes        the sizes to measure at            records    results as files
staging       plans that carry candidates        trial      a measurement and its result, as plain data
shortlist     each kernel's candidates, alone    measure    carrying one out, on inputs from `data`
final         the finalists, in the whole plan   worker     the process in which that happens
fleet         an executor's workers, by device   station    what each of them does
exchange      records for other machines
"""
