"""A small text classifier whose batch size and length are both dynamic."""

import torch
from torch import nn
from torch.export import Dim


class Classifier(nn.Module):
    def __init__(self, words=1000, width=64, classes=4):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.attention = nn.MultiheadAttention(width, num_heads=4, batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, tokens):
        x, _ = self.lstm(self.embedding(tokens))
        attended, _ = self.attention(x, x, x, need_weights=False)
        x = self.norm(x + attended)
        return self.head(x.mean(dim=1)).softmax(dim=-1)


def build():
    torch.manual_seed(0)  # `ptec check` calls this again, and must get the same weights.
    tokens = torch.randint(1000, (2, 16))
    sizes = {"tokens": {0: Dim("batch", max=8), 1: Dim("length", max=128)}}
    return Classifier().eval(), (tokens,), sizes
