"""Tensors whose sizes the data decides, such as detections, in a build whose shapes are all static.

Such a tensor is padded on each axis to its largest size, and its real sizes are expressions of what the run computes.
"""
