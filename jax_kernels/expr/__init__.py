"""Scalar expressions over positions and tables: their nodes, their text, their ranges and their values."""
