"""Studies, which measure at several points: `scale` trains at each, and `net` times collectives.

`bench`, the step profiler and the scaling model (`predict`) are here too. The measurements of `net`
are in `trainbench.network`.
"""
