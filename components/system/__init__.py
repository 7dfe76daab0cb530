"""This package has what any program needs of its machine: errors, files, memory and versions."""
