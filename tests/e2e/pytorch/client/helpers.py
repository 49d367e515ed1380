import numpy as np
import torch


def assert_close(got, want, tolerance=1e-4):
    """Within a share of each output's largest value."""
    assert len(got) == len(want)
    for ours, theirs in zip(got, (each.detach().numpy() for each in want), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(), strict=True)


def names(manifest):
    return tuple([port["name"] for port in manifest[side]] for side in ("inputs", "outputs"))


def assert_covers_source(manifest):
    found = manifest["verification"]
    assert (found["status"], found["covers"], "sample.npz" in found["samples"]) == ("passed", "source", True)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
