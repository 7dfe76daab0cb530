"""How fast the PyTorch back end is, beside plain PyTorch and diffusers in the same run."""
