"""The steps of a mask function that torch replays, on devices that have ways of their own."""

import pytest

from tests.support.isolated import run_python


@pytest.mark.torch_tpu
def test_nothing_is_copied_from_the_host_while_torch_tpu_compiles_our_operator():
    """Its compiler runs the operator on placeholders. With no chip, a copy raises."""
    run_python(
        """
        import pytest
        import torch
        from torch_tpu import _loader

        _loader._init_device("tpu")  # which it does by itself only on a TPU host

        from torch_tpu._internal import execution_mode
        from torch_tpu._internal.compile.tpu_torch_compile import placeholder

        import torch_bsattn as bsa
        from jax_kernels.target import CHIPS, Target
        from tests.support.mask_mod_forms import FORMS, SMALL
        from torch_bsattn import _transports, masks
        from tests.support.inside import lowered, moved

        def on_chip(mask_mod):
            return moved(masks.from_mask_mod(mask_mod).shift(1), lambda x: placeholder(x.shape, x.dtype, False))

        execution_mode.eager_mode = execution_mode.EagerMode._INTERNAL_COMPILE_FX_GRAPH
        query = placeholder((*SMALL[:3], 128), torch.bfloat16, False)
        with pytest.raises(RuntimeError, match="failed to transfer"):
            torch.ones(3).to(query.device)

        for name, mask_mod in FORMS.items():
            _, tables = lowered(on_chip(mask_mod), SMALL, query.device)
            assert all(table.device == query.device for table in tables), name
        with _transports.override_target(Target("tpu", CHIPS["v6e"])):
            out = bsa.block_sparse_attention(query, query, query, on_chip(FORMS["own tables for torch"]))
        assert (out.shape, out.device) == (query.shape, query.device)
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
