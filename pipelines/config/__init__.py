"""This package has Hydra turn overrides and YAML files into typed settings and built objects."""
