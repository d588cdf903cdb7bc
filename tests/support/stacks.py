"""Divides the slow tests that both stacks can run between them, so that CI runs each once.

It applies only with `--share-stacks`, which .ci/run passes. A test that is not named here runs on both stacks. Most
go to the default one, whose JAX compiles for a CPU twice as fast.
"""

import re

_NEWEST_ONLY = (
    r"(?<!test_edge_lengths\.py)::.*pallas_gpu",  # a GPU's users have the newest JAX
    r"test_compile_with_a_mask_built_inside\[cpu",
    r"test_dense_form_and_density|test_any_tpu_tiling",
    r"test_package\.py|test_on_several_processes\[2|test_under_torchrun",
    r"test_hf\.py::test_greedy_tokens.*(mistral|gpt_oss|gpt2)|test_gradient_checkpointing.*gpt2",
)
_DEFAULT_ONLY = (
    r"test_(attention|options|properties|biases|buckets|float_masks|hidden_keys|lists|varlen|matmul)\.py",
    r"test_(masks|mask_mod|score_mod|routing|function_values|captured_gradients)\.py",
    r"test_hf_register\.py::.*pallas_tpu|test_any_number_of_shapes",
    r"test_docs\.py|test_rough_functions\.py|test_tpu_interpreter\.py|test_on_several_processes\[4",
)
# Even in those files: what leans on a version's compiler or tracer, and one case of each walk of the CPU backend.
_BOTH = r"::.*(compile|export|signature|paged|(every_backend|every_kind_at_once|packed_and_causal).*[\[-]xla[\]-])"
_NEED_A_COMPILER = {"libtpu", "torch_tpu", "cuda"}
# The same kernels run on CPU tensors. Inside torch_xla's graph, one case shows that the interpreter is spliced rightly.
_REPEATED = r"test_attention\.py::(?!test_ragged_causal_edge).*\[xla-pallas_tpu"


def is_left_to_the_other(item, is_default):
    def matches(*patterns):
        return bool(re.search("|".join(patterns), item.nodeid))

    if is_default:
        return matches(*_NEWEST_ONLY, _REPEATED)
    needs_a_compiler = any(marker.name in _NEED_A_COMPILER for marker in item.iter_markers())
    return matches(*_DEFAULT_ONLY) and not (matches(*_NEWEST_ONLY, _BOTH) or needs_a_compiler)
