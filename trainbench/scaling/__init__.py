"""Studies, which measure at several points: `scale` trains at each, and `net` times collectives.

The step profile and the forecasts of `scale` are here too. The measurements of `net` are in
`trainbench.network`.
"""
