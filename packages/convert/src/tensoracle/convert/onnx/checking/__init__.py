"""What an engine is checked and debugged against: a model's own answers, and inputs that it accepts."""
