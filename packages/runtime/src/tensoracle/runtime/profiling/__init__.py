"""Where an engine's time goes: `Execution.profile` and `tensoracle bench --layers`."""
