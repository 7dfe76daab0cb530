"""Adapters: their spellings, their scales, and what each of their tensors changes."""
