"""FlexAttention's `mask_mod` and `score_mod`, from a Python function to an expression for the kernels.

record      calls the function on `symbol`s, and writes down each torch call: a `script`, which is text
graph       traces a script into a `torch.fx` graph of ATen's operators
translate   turns what it can of a graph into an expression, by `rules`, one of its `elements` at a time
functions   has the rules that only a score_mod needs, and `vectors` those for products and norms
edges       finds the floats that must have torch's last bits
overruns    finds where a result rests on an index that is out of range
replay      works out the rest in torch, for each token or as bit-packed pairs
pullback    takes the gradients of those values back to the captured tensors
lowering    does all this inside the attention operator, where sizes are known and no compiler looks
"""
