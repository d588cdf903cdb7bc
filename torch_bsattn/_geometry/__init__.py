"""Where a call's tokens lie: its shapes, sequences, pages, buckets and shards.

An `arrange` takes tensors in one of the public forms. It gives a `Call`, and a function that brings its results back.
"""
