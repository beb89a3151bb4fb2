"""A loaded engine, its executions, and the facts of its entry."""
