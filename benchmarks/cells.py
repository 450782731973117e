"""A recurrent cell that a Python loop steps, beside the file of the layer that does the same.

    python -m benchmarks.cells

One thread, CPU time, medians of calls that take turns.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.export import Dim

import ptec
from benchmarks import engines, measure

SIZES = [(1, 200, 80, 128), (1, 200, 256, 256), (1, 100, 512, 512), (8, 100, 128, 256)]  # Batch, steps, two widths.


class Stepped(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, hidden)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h, c = x.new_zeros(x.size(0), self.cell.hidden_size), x.new_zeros(x.size(0), self.cell.hidden_size)
        outputs = []
        for t in range(x.size(1)):
            h, c = self.cell(x[:, t], (h, c))
            outputs.append(h)
        return torch.stack(outputs, 1), c


class Layer(nn.Module):
    def __init__(self, cell: nn.LSTMCell) -> None:
        super().__init__()
        self.lstm = nn.LSTM(cell.input_size, cell.hidden_size, batch_first=True)
        self.lstm.load_state_dict({f"{name}_l0": weight for name, weight in cell.state_dict().items()})

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs, (_, c) = self.lstm(x)
        return outputs, c[0]


def compiled(model: nn.Module, width: int) -> ptec.Program:
    shapes = ({0: Dim("batch", max=8), 1: Dim("steps", max=200)},)
    return ptec.compile(ptec.export(model.eval(), (torch.randn(2, 5, width),), dynamic_shapes=shapes))


def main() -> None:
    torch.manual_seed(0)
    engines.use_threads(1)
    print(f"| Batch | Steps | Input | Hidden | Loop (ms) | `nn.LSTM` (ms) | Ratio |\n{'|---' * 7}|")
    for batch, steps, width, hidden in SIZES:
        stepped, x = Stepped(width, hidden), torch.randn(batch, steps, width)
        files = {"loop": compiled(stepped, width), "layer": compiled(Layer(stepped.cell), width)}
        for program in files.values():
            torch.testing.assert_close(tuple(program.run(x)), stepped(x), atol=1e-4, rtol=1e-4)
        loop, layer = measure.interleaved({name: partial(file.run, x) for name, file in files.items()}, 1, 1).values()
        print(f"| {batch} | {steps} | {width} | {hidden} | {loop:.2f} | {layer:.2f} | {loop / layer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
