"""The full solver: a mixed-integer program over counts of GPUs, written with PuLP and solved by HiGHS."""
