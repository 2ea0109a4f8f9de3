"""Collectives over peer memory: each rank writes straight into the others' GPU memory, within one kernel.

`mailboxes.py` has the protocol. The twin of these kernels is NCCL, through `parallel/collectives.py`.
"""
