"""FlexAttention's `mask_mod` and `score_mod`, from a Python function to an expression for the kernels.

record      calls the function on symbols, and writes down each torch call: a `program`, as text
translate   turns what it can of a program into `terms`, the source that `jax_kernels` reads
overruns    tells a captured tensor that is too short from one whose end is masked
replay      works out the rest in torch, per token or as bit-packed pairs
integers    the division and bit operations that replay needs on the xla device
lowering    does both inside the attention operator, where sizes are known and no compiler looks
"""
