"""The attention and mask functions that `torch_bsattn.hf` gives to transformers."""
