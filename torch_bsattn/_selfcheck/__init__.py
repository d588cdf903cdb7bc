"""`python -m torch_bsattn`.

supervisor  runs the worker in a process of its own, so that a crash or a hang is reported too
worker      takes each step, and tells the supervisor what it found
machine     finds the accelerator and opens it
families    has a call for each family of TPU kernels
trials      compares and times attention on it
report      holds the findings, without private names, and prints them
"""
