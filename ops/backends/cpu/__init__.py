"""The CPU device: TE stages are fused, laid out and scheduled by rule, and TVM turns the loops into object code."""
