"""FlexAttention's `mask_mod` and `score_mod`, from a Python function to an expression for the kernels.

record      calls the function on `symbol`s, and writes down each torch call: a `program`, as text
dynamo      makes torch.compile trace that faithfully
translate   turns what it can of a program into `terms`, the source that `jax_kernels` reads, by `rules`, in `arrays`
edges       finds where a float's last bit matters, and `floats` then gives torch's
overruns    tells a captured tensor that is too short from one whose end is masked
replay      works out the rest in torch, per token or as bit-packed pairs; `on_xla` gives that device torch's results
lowering    does both inside the attention operator, where sizes are known and no compiler looks
"""
