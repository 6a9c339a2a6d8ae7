"""Kernels in the Triton language, each beside the function that launches it.

A model's sizes are compile-time constants and a batch's are not, so nothing is compiled after the warm-up.
Triton gives meaning to a kernel's annotations, so only the constants have one.
"""
