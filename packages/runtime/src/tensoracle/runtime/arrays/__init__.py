"""Arrays of NumPy, torch and the GPU, and conversions that keep their values."""
