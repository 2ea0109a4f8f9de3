"""Warp-specialised kernels, with TMA producers and WGMMA consumers, in Gluon, Triton's lower-level language.

Each is a faster form of a general kernel, for Hopper alone, and Triton's interpreter cannot run it.
Import these modules only where `backend.runs_gluon()` holds.
"""
