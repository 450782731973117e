import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim

import ptec
from tests.frontend.capture.rewriting.support import ROWS, agrees, refusal, rows
from tests.support import compiled, exported, instructions


def rows_written_in_place(x):
    table = x.new_zeros(x.size(0), x.size(0))
    for i in range(len(x)):
        table[i] = (x - x[i]).abs().sum(1)
        table[i, i] = i
    return table


def every_kind_of_range(x):
    total = 0
    for i in range(x.shape[0] - 1, -1, -2):
        total = total * 0.5 + x[i]
    for i, (a, b) in enumerate(zip(x, reversed(x), strict=True), 1):
        total += a * b * i
    for piece in x.split(5):
        total = total + piece.amax(0)
    return total


def break_continue_and_else(x):
    skipped = 0
    for row in x:
        if row[0] < 0:
            skipped += 1
            continue
        if row.sum() > 4:
            break
    else:
        return row, torch.tensor(-1)
    return row * 2, torch.tensor(skipped)


def return_from_nested_loops(x):
    for i in range(x.shape[0]):
        for j in range(i):
            if (x[i] - x[j]).abs().sum() < 1.5:
                return torch.tensor([i, j])
    return torch.tensor([-1, -1])


def none_until_the_first_turn(x):
    best, previous, steps = None, None, x[0] * 0
    for t, row in enumerate(x):
        if best is None or row.sum() > best.sum():
            best = row
        if t > 0:
            steps = steps + (row - previous).abs()
        previous = row
    return best, steps


def while_on_data(x):
    left, count = x.clone(), 0
    while left.abs().max() > 1:
        left[left.abs().amax(1).argmax()] /= 2
        count += 1
    return left, torch.tensor(count)


def growing_by_cat_until_a_length(x):
    tokens = x[0].argmax()[None]
    while len(tokens) < 9 and tokens.sum() < 6:
        tokens = torch.cat([tokens, (x[tokens[-1] % len(x)].argmin() + 1)[None]])
    return tokens


def a_sliding_window(x):
    window = x[:1]
    while window.abs().sum() < 90:
        window = torch.cat([window, window[-1:].abs() * 2 + 1])[-4:]
    return window


def suppression_by_shrinking(x):
    order, kept = x[:, 0].argsort(), []
    while order.numel() > 0:
        kept.append(order[0].item())
        rest = order[1:]
        order = rest[(x[rest, 0] - x[order[0], 0]).abs() > 0.5]
    return torch.tensor(kept, dtype=torch.long)


def lists_of_numbers(x):
    text, spans = [0], []
    for t, frame in enumerate(x):
        emitted = 0
        while emitted < 2:
            label = int((frame + emitted * text[-1]).argmax())
            if label == 0:
                break
            text.append(label)
            emitted += 1
        spans.append((t, len(text)))
    return torch.tensor(text), torch.tensor(spans), torch.tensor(sum(text) + max(text))


def pieces_of_unequal_size(x):
    pieces = []
    for row in x:
        pieces.append(x[x[:, 0] > row[0]].T)
    return torch.cat(pieces, 1)


def comprehensions(x):
    doubled = torch.stack([row * 2 for row in x], 1)
    positive = [x[0]] + [x[i] for i in range(len(x)) if x[i, 0] > 0]
    return doubled, torch.cat(positive), sum(value for value in x[:, 0].tolist()) * x


def a_list_as_a_stack(x):
    stack = []
    for value in x.argmax(1).tolist():
        if stack and stack[-1] == value:
            stack.pop()
        else:
            stack.append(value)
    return torch.tensor(stack[::-1], dtype=torch.long), torch.tensor(2 in stack)


def _collect(found, row):
    if row.sum() > 0:
        found.append(row)
    return -row


def a_list_that_a_helper_fills(x):
    found = [x[0]]
    for row in x:
        found.append(_collect(found, row))
    return torch.stack(found)


def a_new_list_on_each_turn(x):
    path = [0]
    for row in x:
        path = path + [int(row.argmax())]  # noqa: RUF005
    return torch.tensor(path)


def over_unique_values(x):
    labels, y = x.argmax(1), torch.zeros_like(x)
    for label in labels.unique():
        y[labels == label] = x[labels == label].mean(0)
    return y


def counting_without_end(x):
    for step in itertools.count():
        x = x / 2
        if x.abs().max() < 0.1:
            return x, torch.tensor(step)
    raise AssertionError


def a_bound_by_assertion(x):
    found, y = [], x[0]
    while y.abs().max() > 0.01 or not found:
        assert len(found) < 30
        found.append(y)
        y = y / 2
    return torch.stack(found)


def set_afresh_on_some_turns(x):
    kept = x[:1]
    for row in x:
        if row[0] > 1:
            kept = row.expand(20, 3)
        elif row[0] > 0:
            kept = torch.cat([kept, row[None]])
    return kept


def farthest_points(x):
    picked, distances, far = torch.zeros(len(x) // 2, dtype=torch.long), torch.full((len(x),), 1e9), 0
    for i in range(len(picked)):
        picked[i] = far
        distances = distances.minimum((x - x[far]).square().sum(1))
        far = distances.argmax()
    return picked


def swapping(x):
    a, b = x[0], x[0] + 1
    for row in x:
        a, b = b, a + row
    return a, b


@pytest.mark.parametrize(
    "model",
    [
        rows_written_in_place,
        every_kind_of_range,
        break_continue_and_else,
        return_from_nested_loops,
        none_until_the_first_turn,
        while_on_data,
        growing_by_cat_until_a_length,
        a_sliding_window,
        suppression_by_shrinking,
        lists_of_numbers,
        pieces_of_unequal_size,
        comprehensions,
        a_list_as_a_stack,
        a_list_that_a_helper_fills,
        a_new_list_on_each_turn,
        over_unique_values,
        counting_without_end,
        a_bound_by_assertion,
        set_afresh_on_some_turns,
        farthest_points,
        swapping,
    ],
)
def test_loops_match_eager(model):
    agrees(model)


def test_sizes_from_data_are_bounded_by_the_size_that_they_add_up_to():
    def model(x, grids):
        places = [torch.arange(height)[:, None].expand(height, width).flatten() for height, width in grids.tolist()]
        return x + torch.cat(places)[:, None]

    grids = torch.tensor([[[1, 2], [2, 1]], [[12, 1], [0, 3]], [[2, 3], [1, 1]]])
    agrees(model, *zip(rows(4, 12, 7), grids, strict=True), dims=[{0: ROWS}, None])


def test_a_loop_may_make_no_turns():
    def model(x):
        total, kept = x.new_ones(3), [x.new_zeros(3)]
        for row in x:
            total = total * row
            kept.append(total)
        return total, torch.stack(kept)

    agrees(model, *rows(4, 0, 1), dims=[{0: Dim("rows", max=9)}])


class Decoder(nn.Module):
    def __init__(self, limit):
        super().__init__()
        torch.manual_seed(3)
        self.limit, self.embed, self.step, self.head = limit, nn.Embedding(5, 3), nn.GRUCell(3, 3), nn.Linear(3, 5)

    def forward(self, hidden):
        tokens = torch.ones(1, dtype=torch.long)
        for _ in range(self.limit):
            hidden = self.step(self.embed(tokens[-1:]), hidden)
            token = self.head(hidden).argmax(-1)
            tokens = torch.cat([tokens, token])
            if token.item() == 0:
                break
        return tokens


def test_the_file_does_not_grow_with_a_loops_bound():
    short = agrees(Decoder(8), *rows(1, 1, 1, 1), dims=None, backends=["xnnpack"]).program
    long = compiled(exported(Decoder(5000), rows(1)))
    assert instructions(long) == instructions(short)
    assert len(long.to_bytes()) < len(short.to_bytes()) + 64


def test_a_loop_whose_index_picks_a_layer_is_unrolled():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(3, 5), nn.Linear(5, 4), nn.Linear(4, 6), nn.Linear(6, 2)])

        def forward(self, x):
            for i in range(len(self.layers)):
                x = self.layers[i](x)
                if x.max() > 2:
                    break
            return x

    agrees(Model())


def grows_without_a_bound(x):
    while x.abs().sum() < 1000:
        x = torch.cat([x, x[:1] * 2])
    return x


def appends_one_tensor_that_it_changes(x):
    state, seen = x[0].clone(), []
    for row in x:
        state += row
        seen.append(state)
    return torch.stack(seen)


def builds_a_string(x):
    text = ""
    for row in x:
        text += "a" if row.sum() > 0 else "b"
    return x * len(text)


def returns_a_varying_list(x):
    return [row * 2 for row in x]


def sorts_a_varying_list(x):
    return torch.tensor(sorted(x[:, 0].tolist()))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (grows_without_a_bound, "(while x.abs().sum() < 1000:) grows a tensor or a list"),
        (appends_one_tensor_that_it_changes, "(state += row), and later uses another"),
        (builds_a_string, "another kind of value in text"),
        (returns_a_varying_list, "Return torch.stack"),
        (sorts_a_varying_list, "this use of them cannot be followed"),
    ],
)
def test_what_a_loop_cannot_carry_is_refused_with_a_fix(model, words):
    assert words in refusal(model)


def test_a_bound_that_a_later_turn_passes_fails_the_call():
    def model(x):
        found = []
        for _ in range(int(x[0, 0])):
            assert len(found) < 4
            found.append(x[0])
        return torch.stack(found)

    program = compiled(exported(model, [torch.full((4, 3), 2.0)], [{0: ROWS}]))
    assert program.run(torch.full((2, 3), 4.0))[0].shape == (4, 3)
    with pytest.raises(ptec.PtecError, match=r"len\(found\) < 4"):
        program.run(torch.full((2, 3), 5.0))


def test_a_counter_may_pass_a_size_only_where_that_is_smaller_than_the_example():
    def model(x):
        kept, turn = x, 0
        while turn < 3 and len(kept) % 2 == 0:
            turn += 1
            if turn > x.shape[0]:
                kept = kept[-1:]
            elif x.shape[0] <= 4:
                continue
        return kept * turn

    agrees(model, *rows(3, 2, 1, 4, 12))
