"""Divides the slow tests that both stacks can run between them, so that CI runs each once and stays under 30 minutes.

It applies only with `--share-stacks`, which .ci/run passes. The sweep over edge lengths always runs on both.
"""

import re

_NEWEST_ONLY = (
    r"(?<!test_edge_lengths\.py)::.*pallas_gpu",  # a GPU's users have the newest JAX
    r"test_compile_with_a_mask_built_inside\[cpu",
    r"test_dense_form_and_density|test_any_tpu_tiling",
    r"test_package\.py|test_on_several_processes\[2|test_under_torchrun",
)
_DEFAULT_ONLY = (
    r"(test_attention|test_options|test_properties|test_matmul|test_mask_mod|test_hf_register)\.py::.*pallas_tpu",
    r"test_properties\.py::test_attention$",
    r"test_docs\.py|test_rough_functions\.py|test_tpu_interpreter\.py|test_on_several_processes\[4",
)
# The same kernels run on CPU tensors. Inside torch_xla's graph, one case shows that the interpreter is spliced rightly.
_REPEATED = r"test_attention\.py::(?!test_ragged_causal_edge).*\[xla-pallas_tpu"


def is_left_to_the_other(node_id, is_default):
    return bool(re.search("|".join((*_NEWEST_ONLY, _REPEATED) if is_default else _DEFAULT_ONLY), node_id))
