"""This package has the parts that the stages work with. It is internal: the public interface is the module `h3run`."""
