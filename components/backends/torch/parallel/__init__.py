"""This package splits one clip over several devices: the transformer by rows and heads, and the decoder by tiles."""
