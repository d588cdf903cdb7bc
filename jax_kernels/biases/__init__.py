"""The parts of a score's expression that read a table for each pair, or that have a gradient.

kinds        the few forms of table that the kernels know, each with its read and its gradient
separation   finds the biases, runs a backend on their tables, and takes the gradients back to the call's own
sums         adds up gradients by diagonal, or by any index, in a fixed order
"""
