"""The scheduling cycle: a snapshot and forecasts in, actions out. It has no clock and no I/O.

Begin with `cycle`. The controller calls it on a live cluster, and a replay on a simulated one. Its tuning
constants are in `parameters`, and the policies that it is compared with are in `baselines`.
"""
