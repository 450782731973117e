"""Many layers on one input, since exporting and compiling them together is much quicker."""

from torch import nn


class Each(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = list(layers)
        self.owned = nn.ModuleList(layer for layer in self.layers if isinstance(layer, nn.Module))

    def forward(self, x, *others):
        return [layer(x, *others) for layer in self.layers]
