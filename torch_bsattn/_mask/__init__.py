"""Masks: their text, their tensors, and the ways to make one."""
