"""What a caller declares about an engine: its options, params and sizes."""
