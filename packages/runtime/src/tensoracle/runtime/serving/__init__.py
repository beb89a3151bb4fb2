"""Many callers on one engine."""
