"""The operator library: definitions, kernels, devices and targets."""
