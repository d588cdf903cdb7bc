"""Attention over several devices: shards, and the exchanges between them."""
