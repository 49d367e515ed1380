"""A custom op in standard ONNX ops.

    TracedFunction --lower--> Script --replay--> nodes

A traced function has static shapes. For dynamic dimensions, the scripts of several sizes are replayed as one
(sizes.py).
"""
