"""Export a PyTorch module or a Hugging Face folder on the user's side. It imports torch, so import it only then."""
