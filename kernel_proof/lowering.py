"""From a JAX function to the Mosaic modules of its kernels, as a TPU's runtime would be handed them."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import jax.export
from jax.experimental import mosaic
from jaxlib.mlir.passmanager import PassManager

from jax_kernels.target import Chip, Target
from kernel_proof.module import Module
from torch_bsattn._transports import isolation

_SCOPE_NAME = re.compile(r'(?<=message = )"[^"]*"')
_LAUNCH = ("input_output_aliases", "vmem_limit_bytes", "disable_bounds_checks", "flags")
_NEWER_WAIT = re.compile(r'^ *"stable_mosaic.tpu.wait_dma".*', re.MULTILINE)  # has no older form, and no layout
_SERIALISE = "builtin.module(mosaic-serde{serialize=true target-version=7})"  # the newest that jaxlib 0.7.1 reads


@dataclass(frozen=True)
class Kernel:
    name: str
    chip: Chip
    mlir: Any  # the module as Pallas made it
    launch: dict[str, Any]  # what Pallas hands to the compiler beside it

    @property
    def generation(self) -> int:
        """That of an unknown chip is the oldest that we support."""
        digit = re.search(r"\d", self.chip.name)
        return int(digit[0]) if digit else 4

    @functools.cached_property
    def module(self) -> Module:
        return Module(self.mlir.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))

    @property
    def first_line(self) -> str:
        """Of its source, for a finding about the whole kernel."""
        return next(filter(None, map(self.module.where, self.module.ops)), "")

    @functools.cached_property
    def digest(self) -> str:
        """Of the module and its launch, without source locations and names."""
        text = self.mlir.operation.get_asm(print_generic_op_form=True, enable_debug_info=False)
        text = _SCOPE_NAME.sub("", text.replace(str(self.mlir.operation.attributes["sym_name"]), ""))
        return hashlib.sha256(repr([text, *(self.launch[key] for key in _LAUNCH)]).encode()).hexdigest()[:16]

    def serialised(self) -> str:
        """In the form that jaxlib 0.7.1 reads. It cannot read the bytecode of later versions."""
        with self.mlir.context as context, self.mlir.operation.location:
            context.allow_unregistered_dialects = True
            copy = self.mlir.operation.clone(ip=False)
            PassManager.parse(_SERIALISE).run(copy)
            return _NEWER_WAIT.sub("", copy.get_asm(print_generic_op_form=True, enable_debug_info=True))


def lower(chip: Chip, function: Callable[..., Any], *shapes: Any) -> tuple[list[Kernel], jax.export.Exported]:
    """Raises whatever Pallas's lowering or Mosaic's verifier does."""
    kernels: list[Kernel] = []
    hand_over = mosaic.lower_module_to_custom_call

    def record(*arguments: Any, module: Any, **launch: Any) -> Any:
        module.operation.verify()
        kernels.append(Kernel(launch["kernel_name"], chip, module, launch))
        return hand_over(*arguments, module=module, **launch)

    with isolation.tracing(Target("tpu", chip)), mock.patch.object(mosaic, "lower_module_to_custom_call", record):
        # A function of its own, since JAX would not lower one again that it has seen.
        exported = jax.export.export(jax.jit(lambda *arrays: function(*arrays)), platforms=["tpu"])(*shapes)
    return kernels, exported
