"""Times from libtpu's schedules, in microseconds, as `benchmarks/tpu.py --compiler` gives them. None is fitted.

JAX's Splash and the real shapes were compiled by libtpu 0.0.21, and tokamax's by 0.0.54. Ours were by both. A row
checks the model only while its kernels are those that were compiled, so delete it when they change.
"""

# case: for each of `COLUMNS`, (v5e, v6e), for one head
COLUMNS = ("ours, libtpu 0.0.21", "ours, libtpu 0.0.54", "splash", "tokamax")
OF_MASKS = {
    "causal_8k": ((375, 196), (366, 172), (457, 238), (386, 187)),
    "window_32k": ((437, 252), (424, 234), (894, 549), (766, 402)),
    "window_global_16k": ((289, 196), (276, 184), (1039, 651), (618, 357)),
    "random128_16k": ((356, 205), (350, 187), (3067, 1760), (2168, 1365)),
    "random512_16k": ((296, 157), (291, 138), (582, 376), (424, 242)),
    "gqa_window_32k": ((412, 230), (404, 206), (886, 549), (760, 386)),
    "documents_32k": ((661, 408), (635, 367), (4573, 2349), (1063, 572)),
}
# (case, chip): (our kernels, the other operations)
OF_REAL_SHAPES = {
    ("llama_1b", "v5e"): (3060, 594),
    ("gpt_oss", "v5e"): (1939, 2172),
    ("bert", "v5e"): (1411, 1355),
    ("mla", "v5e"): (4519, 450),
    ("long_window", "v5e"): (14090, 4951),
    ("blocks64", "v5e"): (8698, 42),
    ("decode", "v5e"): (6738, 25),
    ("decode_window", "v5e"): (2697, 26),
    ("llama_1b", "v6e"): (1549, 297),
    ("gpt_oss", "v6e"): (1179, 1086),
}
