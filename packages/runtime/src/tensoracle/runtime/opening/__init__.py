"""`open_engine` and its kin, and what takes several builds: tuning, automatic fp32 and refitting."""
