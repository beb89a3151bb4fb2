"""What makes an engine stand in for a PyTorch module. These files import torch."""
