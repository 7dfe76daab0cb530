"""This package reads adapters: their spellings, their scales, and what each of their tensors changes."""
