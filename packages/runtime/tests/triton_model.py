"""A perceptron whose norm is a Triton kernel."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rms_norm(x, y, stride, width: tl.constexpr):
    places = tl.program_id(0) * stride + tl.arange(0, width)
    row = tl.load(x + places).to(tl.float32)
    tl.store(y + places, row * tl.rsqrt(tl.sum(row * row) / width + 1e-6))


class WithTriton(torch.nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.before, self.after = (
            torch.nn.Sequential(
                *(layer for _ in range(depth) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())),
                torch.nn.Linear(width, width),
            )
            for _ in range(2)
        )

    def forward(self, x):
        x = self.before(x)
        y = torch.empty_like(x)
        _rms_norm[(x.shape[0],)](x, y, x.stride(0), x.shape[1])
        return self.after(y)
