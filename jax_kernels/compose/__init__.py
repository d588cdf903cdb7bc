"""Backends that are made of others. A call goes down through them in this order.

shards      one view of the problem for each device; `reach` plans the `exchanges` that bring it its keys
ring        one view for each shard of the keys, as they go round; or `nearby`, one for the keys that a document needs
lists       one view for the keys that each query lists, and one for the rest
bricks      the tokens of a grid in another order, which `reordered` makes into a problem
contained   a second pass, which keeps a NaN to the pairs that attend to it
bands       one view for each band of queries, where a score's tables would be too large

`view` makes each of those views, and `merge` puts their results together.
"""
