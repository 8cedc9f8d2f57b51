"""Scalar formulas, and their translation to vector machine code through Numba's LLVM.

A formula is written once, for one particle, as an `Expr`. It runs on `WIDTH` particles at a time
with explicit vector instructions, so its speed does not hang on what an auto-vectoriser can prove.
"""
