"""The runtime's commands. The module of each has `configure(parser)` and `execute(options)`."""
