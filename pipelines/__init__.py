"""This package decides what happens in which order. It is internal: the public interface is the module `h3run`."""
