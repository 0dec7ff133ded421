"""A small decoder with random weights, in plain PyTorch. KVStream is its attention and cache."""

import torch
from torch import Tensor, nn

from kvstream_torch import KVStream

VOCABULARY, POSITIONS, HEADS, KV_HEADS, HEAD_DIM = 256, 4096, 8, 2, 32
WIDTH = HEADS * HEAD_DIM


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH + 2 * KV_HEADS * HEAD_DIM)
        )
        self.attention = KVStream(KV_HEADS, HEAD_DIM, budget=512, resident=1024, evict="forecast")
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)  # [batch, heads, tokens, head_dim]
        x = x + self.out(self.attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor, start: int) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[start : start + ids.shape[1]]
        return self.head(self.blocks(x)[:, -1:])


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    decoder = Decoder().to(device)
    ids, fed = torch.randint(VOCABULARY, (1, 3000), device=device), 0
    with torch.inference_mode():
        for _ in range(32):  # the first call is the prefill
            logits, fed = decoder(ids[:, fed:], fed), ids.shape[1]
            ids = torch.cat([ids, logits.argmax(-1)], 1)
    print(ids[0, -32:].tolist())
    for block in decoder.blocks:
        print(block.attention.stats())


if __name__ == "__main__":
    main()
