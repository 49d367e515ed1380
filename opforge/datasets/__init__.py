"""Make a `dataset.npz` from folders of images or `.npy` files."""
