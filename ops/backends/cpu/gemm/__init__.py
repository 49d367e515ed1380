"""Sums of products in tiles, for matrices and for convolutions with channels last: one driver, and its microkernels.

The output's densest axis is the columns. The `right` operand varies along them and is read in panels, a few vectors
wide. The `left` one is read from wherever it lies, for each of a few rows.
"""
