"""The model of step time, which `predict` and `scale` share.

`setup` describes a training job, `traffic` lists its collectives, `model` turns both into seconds,
and `fit` finds the model's parameters from measured jobs.
"""
