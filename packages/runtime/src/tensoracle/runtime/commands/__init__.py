"""The commands `build`, `run`, `bench` and `doctor`. Each module has `configure(parser)` and `execute(options)`."""
