"""Trains an unmodified module for many clients at once.

`engine` divides a cohort into `chunks`, and `trainer` trains each with one forward and one backward pass a step.
In that pass `function_mode` replaces every torch call by one for all clients, from `rules` or else by vmap.
A plain MLP skips Python altogether: see `mlp_detect` and `mlp_kernel`.
`self_check` and `padding` decide which modules and batches all this is safe for.
"""
