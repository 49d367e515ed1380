"""The `.pt2` files of `torch.export.save`, read with no torch and no pickle."""
