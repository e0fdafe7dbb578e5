"""Transformer blocks for the generator's coarse levels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import HEAD_DIM

ROTARY_BASE = 200  # about the longest wavelength, in tokens, divided by 2 pi


def compute_rotary_embedding(features: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Axial RoPE for `features` (B,C,H,W): cosines and signed sines, (H*W,1,1,HEAD_DIM) in fp32.

    `scale` multiplies the positions.
    """
    (height, width), count, device = features.shape[2:], HEAD_DIM // 4, features.device
    frequencies = (-math.log(ROTARY_BASE) / count * torch.arange(count, device=device)).exp()
    if scale is not None:
        frequencies = frequencies * scale
    angles = torch.arange(max(height, width), device=device)[:, None] * frequencies
    y, x = angles[:height, None].expand(-1, width, -1), angles[:width].expand(height, -1, -1)
    angles = torch.cat([y, x], 2).view(-1, 1, 1, HEAD_DIM // 2)
    angles = torch.cat([-angles, angles], 3)
    return angles.cos(), angles.sin()


class TransformerBlock(nn.Module):
    """Depthwise convolution, global self-attention with QK-norm and RoPE, then a SwiGLU MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = width * 5 // 2
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.temperature = nn.Parameter(torch.full((width // HEAD_DIM, 1), 1.5))
        self.projection = nn.Linear(width, width, bias=False)
        self.mlp_in = nn.Linear(width, 2 * hidden_width, bias=False)
        self.mlp_out = nn.Linear(hidden_width, width, bias=False)
        nn.init.normal_(self.depthwise.weight, std=0.1)
        nn.init.zeros_(self.projection.weight)
        nn.init.zeros_(self.mlp_out.weight)

    def forward(self, tokens: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`tokens` is (B,H,W,C). Plain views replace einops, which costs more operator calls."""
        channels = tokens.shape[3:]
        normalized = F.layer_norm(tokens, channels).permute(0, 3, 1, 2)
        tokens = tokens + self.depthwise(normalized).permute(0, 2, 3, 1)
        qkv = self.qkv(F.layer_norm(tokens, channels))
        qkv = qkv.view(len(tokens), len(cos), 3, -1, HEAD_DIM)  # (B,H*W,3,heads,HEAD_DIM)
        query_key = F.rms_norm(qkv[:, :, :2].float(), (HEAD_DIM,), eps=1e-6)
        query_key = torch.addcmul(query_key * cos, query_key.roll(HEAD_DIM // 2, -1), sin)
        query, key = query_key.to(qkv.dtype).unbind(2)
        query, key, value = (
            x.transpose(1, 2) for x in (query * self.temperature, key, qkv[:, :, 2])
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.projection(attended.transpose(1, 2).reshape(tokens.shape))
        gate, hidden = self.mlp_in(F.layer_norm(tokens, channels)).chunk(2, -1)
        return tokens + self.mlp_out(F.silu(gate) * hidden)


class Transformer(nn.ModuleList):
    """A stack of blocks that share one rotary embedding. With no blocks it is the identity."""

    def __init__(self, width: int, block_count: int) -> None:
        super().__init__(TransformerBlock(width) for _ in range(block_count))

    def forward(self, features: Tensor, position_scale: Tensor | None) -> Tensor:
        if not len(self):
            return features
        cos, sin = compute_rotary_embedding(features, position_scale)
        tokens = features.permute(0, 2, 3, 1)
        for block in self:
            tokens = block(tokens, cos, sin)
        return tokens.permute(0, 3, 1, 2)
