"""Speed and accuracy, as ratios to peers in one run. `make bench` runs them."""
