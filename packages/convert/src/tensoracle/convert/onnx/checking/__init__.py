"""What an engine is checked against: a model's own answers, and inputs that it accepts."""
