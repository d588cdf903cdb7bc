"""The parts of a score's expression that read a table for each pair, or that have a gradient.

kinds     finds them, and gives each a table in one of the few forms that the kernels know
bands     takes the queries a band at a time where such a table would be large
wrapped   runs a backend on those tables, and takes their gradients back to the call's own
sums      adds up gradients by diagonal, or by any index, in a fixed order
"""
