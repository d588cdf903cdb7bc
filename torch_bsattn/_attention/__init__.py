"""Attention as PyTorch sees it: the call, the module, and the operators with their gradients."""
