"""Checks the TPU kernels with JAX alone: `python -m kernel_proof`. docs/kernels.md explains the steps.

cases       the calls whose kernels are checked
lowering    from a JAX function to its kernels' Mosaic modules
module      a module's text, read into operations
layout      the half of the TPU's compiler that jaxlib 0.7.1 carries
precedents  the forms of operations, and the list of those that a TPU is known to take
shipped     JAX's and tokamax's kernels, which are precedents
rules       what a TPU demands and the layout passes do not
memory      the rule on VMEM and SMEM
ledger      the digests of the modules that libtpu has compiled
proof       the steps, one after another
"""
