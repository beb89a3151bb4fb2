"""Finding the node at which an engine goes wrong: `debug`, and `keep_fp32="auto"`."""
