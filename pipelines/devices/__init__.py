"""This package runs jobs on several devices, with one worker process for each.

`workers` is the parent's side, and `worker` is each process. Workers that share one clip are its ranks: every one runs
the same graph, and `ranks` says how they stay in step.
"""
