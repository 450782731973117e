import functools
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ptec
from ptec.errors import PtecWarning
from tests.frontend.capture.rewriting.support import ROWS, agrees, refusal, rows
from tests.support import Loaded, assert_same, compiled, exported


def elifs_and_early_returns(x):
    if x.sum() > 5:
        return x * 2
    elif x.mean().item() < -1:  # noqa: RET505
        y = x[:1]
    else:
        y = x + 1
    if not y.max() > 1:
        return y.sin()
    return y


def boolean_operators(x):
    low, high = x.min(), x.max()
    y = x if low < -1 and (high > 2 or x.shape[0] > 5) else -x
    return y * (2 if -1 < x[0, 0] < 1 else 3), (low > 0) or (high < 0)


def sizes_that_the_example_lacks(x):
    if x.shape[0] > 8:
        return x[8] + x.topk(9, dim=0).values.sum(0)
    if x.shape[0] % 3 == 1 and x.shape[0] != 4:
        return x[1:].reshape(-1, 3, 3).sum((0, 1))
    return x[0]


def sides_of_unequal_size(x):
    if x.sum() > 0:
        x = torch.cat([x, x * 2])
    return F.avg_pool1d(x.T[None], 1)[0] + x.shape[0]


def a_tensor_or_none(x):
    mask = None
    if x.min() < -1:
        mask = x > 0
    y = x + 1
    if mask is not None:
        y = y * mask
    return y


def _mask_if_needed(x):
    if x.min() < -1:
        return x > 0
    return None


def none_from_a_helper(x):
    mask = _mask_if_needed(x)
    return x if mask is None else x * mask


def functions_and_strings(x):
    activation, mode = (torch.relu, "a") if x.sum() > 0 else (torch.tanh, "b")
    y = activation(x)
    return y + {"a": 1, "b": 2}[mode]


def constants_that_an_operator_needs(x):
    axis = 0 if x.sum() > 0 else 1
    return x.softmax(axis)


def writes_through_views(x):
    y = x.clone()
    first = y[0]
    if x.sum() > 0:
        y.mul_(2)
        z = first + 1
    else:
        first[1:] = 7
        z = y[0] * 1
    return y, z, first


def a_write_to_what_may_be_the_input(x):
    if x.sum() > 0:
        x = x * 2
    x += 1
    return x.sum(0)


def a_small_constant_changed_in_place(x):
    count = torch.tensor(0)
    if x.sum() > 0:
        count += 5
    return x + 1 if count > 2 else x


def numbers_and_nan(x):
    value = (x[0, 0] if x.shape[0] > 2 else x[0, 0] * math.nan).item()
    if value > 1:
        kind = 0
    elif value <= 1:
        kind = 1
    else:
        kind = 2
    return torch.tensor(kind), x * math.sqrt(abs(float(x[0, 1])))


def _by_identity(flag):
    return 16 if flag is False else 32


def flags_tested_with_is(x):
    flag = bool(x.sum() > 0)
    count = int(x[0].argmax())
    return x + (1 if flag is True else 2) + (4 if isinstance(count, int) else 8) + _by_identity(flag)


def a_flag_for_an_operator(x):
    q = x[None]
    return F.scaled_dot_product_attention(q, q, q, is_causal=x.shape[0] > 4)


def local_containers(x):
    found = {"scale": 1, "parts": [x, x]}
    if x.sum() > 0:
        found["scale"] = 2
        found["parts"][0] = x.cos()
        found["extra"] = x.sin()
    return found["parts"][0] * found["scale"] + found.get("extra", 0)


def closures_and_lambdas(x):
    total = 0

    def add(row):
        nonlocal total
        if row.sum() > 0:
            total += 1

    add(x[0])
    add(x[-1])
    return next(map(lambda y: y * total if y.max() > 1 else y, [x]))  # noqa: C417


def with_and_try(x):
    with torch.no_grad():
        try:
            if x.sum() > 0:
                return x * 2
            x = x + 1
        finally:
            y = x.abs()
    return y


@torch.no_grad()
@functools.lru_cache(maxsize=0)
def _decorated(x):
    return x.relu() if x.sum() > 0 else x


def through_decorators(x):
    return next(map(functools.partial(_decorated), [x]))


def a_bound_from_the_branch(x):
    count = int(x[0, 0].abs() * 4)
    if 0 < count < 6:
        return torch.ones(count).sum() + x
    return x


def a_test_inside_a_bare_except(x):
    try:
        if x.sum() > 0:
            x = x * 2
    except:  # noqa: E722
        pass
    return x


def sizes_under_three(x):
    is_short, is_pair = x.shape[0] < 3, x.shape[0] == 2
    y = x * x.shape[0] if is_short else x[-3:]
    return y + 1 if is_short and not is_pair else y


def errors_that_the_model_catches(x):
    try:
        if x.sum() > 5:
            raise ValueError
        scale = 1 / (x[0] > 0).sum().item()
    except ValueError:
        return -x
    except ZeroDivisionError:
        scale = 0.0
    return x * scale


def a_division_by_what_may_be_zero(x):
    try:
        return x * (1 / (x[0] > 0).sum().item())
    except ZeroDivisionError:
        return x


def a_root_of_what_may_be_negative(x):
    try:
        return x * math.sqrt(x[0, 0].item())
    except ValueError:
        return x


def whole_tensors_compared(x):
    best = -math.inf
    for row in x:
        best = max(best, row[0].item())
    return x * best if torch.allclose(x, x.abs(), atol=0.5) or x[0].equal(x[-1]) else x


def truth_asked_by_a_builtin(x):
    return x * 2 if any(value < -1 for value in x[0]) or 2 in x.argmax(1) else x


def an_identity_test_that_export_cannot_see(x):
    return x * 2 if (x.sum() < 0).item() is True else x


def either_of_two_that_may_be_one(x):
    a, b = x + 1, x * 2
    if x.sum() > 0:
        a = b
    a.neg_()
    if x.max() > 3:
        return a, 1
    return b, 2


def the_length_of_a_tail_that_is_cut_short(x):
    if x.shape[0] == 2:
        return x
    tail, longer = x[-3:], torch.cat([x, x[:1]])[-3:]
    return tail * len(tail) + longer.sum() * len(longer)


def a_choice_that_only_a_single_row_makes(x):
    if x.shape[0] % 2 == 0 or x.shape[0] > 5:
        return x
    return (torch.sin, torch.cos, torch.neg)[(x.shape[0] + 1) % 3](x)


def a_write_before_an_error(x):
    y = x + 1
    if x.sum() > 1000:
        y.neg_()
        raise ValueError
    return y


def a_size_that_a_slice_seems_to_rule_out(x):
    y = torch.cat([x[:1], x[1:][x[1:, 0] > 0]]).sum(0)
    for row in x:
        if x.shape[0] != 2:
            y = y + row
    return y


def a_single_row(x):
    if x.shape[0] == 1:
        return x * 100
    return x - x.mean(0)


@pytest.mark.parametrize(
    "model",
    [
        elifs_and_early_returns,
        a_size_that_a_slice_seems_to_rule_out,
        a_choice_that_only_a_single_row_makes,
        a_write_before_an_error,
        either_of_two_that_may_be_one,
        the_length_of_a_tail_that_is_cut_short,
        boolean_operators,
        sizes_that_the_example_lacks,
        sides_of_unequal_size,
        a_tensor_or_none,
        none_from_a_helper,
        functions_and_strings,
        constants_that_an_operator_needs,
        writes_through_views,
        a_write_to_what_may_be_the_input,
        a_small_constant_changed_in_place,
        numbers_and_nan,
        flags_tested_with_is,
        a_flag_for_an_operator,
        local_containers,
        closures_and_lambdas,
        with_and_try,
        through_decorators,
        a_bound_from_the_branch,
        a_test_inside_a_bare_except,
        sizes_under_three,
        errors_that_the_model_catches,
        a_division_by_what_may_be_zero,
        a_root_of_what_may_be_negative,
        whole_tensors_compared,
        truth_asked_by_a_builtin,
        an_identity_test_that_export_cannot_see,
        a_single_row,
    ],
)
def test_branches_match_eager(model):
    agrees(model)


def test_an_empty_input_takes_its_own_path():
    def model(x):
        if x.numel() == 0:
            return x.new_full((3,), -1)
        return x.amax(0)

    agrees(model, *rows(4, 0, 1), dims=[{0: Dim("rows", max=9)}])


class _Base(nn.Module):
    def forward(self, x):
        return x + 1


class _Private(_Base):
    def __init__(self):
        super().__init__()
        self.__layer = nn.Linear(3, 3)
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, *, scale: float = 2.0):
        y: torch.Tensor = super().forward(x)
        if y.sum() > 3:
            y = self.__layer(y) * scale
        return self.experts[y[0].argmax()](y)


def test_methods_keep_their_meaning_and_are_left_as_they_were():
    model, code = _Private(), _Private.forward.__code__
    attributes = set(vars(model))
    agrees(model)
    assert _Private.forward.__code__ is code
    assert set(vars(model)) == attributes
    assert "__bool__" not in vars(torch.Tensor)


def test_hooks_and_assigned_buffers_stay_in_the_graph():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("loudest", torch.zeros(3))

        def forward(self, x):
            if x.sum() > self.loudest.sum():
                self.loudest = x.sum(0)
            return x - self.loudest

    model = Model()
    model.register_forward_pre_hook(lambda _module, inputs: inputs[0] + 1)
    model.register_forward_hook(lambda _module, _inputs, output: output * 2)
    agrees(model)


def test_distributions_and_a_masked_decoder_layer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(3, 1, 4, batch_first=True), 1)

        def forward(self, x):
            mask = torch.full((x.shape[0], x.shape[0]), -math.inf).triu(2)
            y = self.decoder(x[None], x[None], tgt_mask=mask)[0]
            return torch.distributions.Categorical(logits=y).entropy()

    agrees(Model())


def _checked(x):
    assert x.max() < 50, "the input is too loud"
    if x.shape[0] == 7 or x.min() < -50:
        raise ValueError(f"bad input, down to {x.min().item():.1f}")
    return x * 2


@pytest.mark.parametrize(
    ("x", "words"),
    [(torch.full((2, 3), 99.0), "the input is too loud"), (torch.ones(7, 3), "ValueError at test_branches.py")],
)
def test_assert_and_raise_become_guards_with_their_message(x, words):
    program = compiled(exported(_checked, rows(4), [{0: ROWS}]))
    assert_same(program.run(torch.ones(5, 3)), [torch.full((5, 3), 2.0)])
    with pytest.raises(ptec.PtecError, match=words):
        program.run(x)


def test_an_integer_that_would_wrap_fails_the_call():
    def model(x):
        digest = 0
        for value in x[:, 0].long().tolist():
            digest = digest * 6364136223 + value
        return torch.tensor(digest % 5)

    program = agrees(model, torch.ones(2, 3), backends=["portable"]).program
    with pytest.raises(ptec.PtecError, match="an integer passes 64 bits"):
        program.run(torch.ones(3, 3))


def test_what_a_branch_checks_holds_only_there():
    def model(x):
        count = int(x[0].argmax())
        if x.sum() > 0:
            assert count < 1
            torch._check(x.shape[0] == 4)
            return x.reshape(2, 6).sum(1)[:1]
        return x[0, :1] * count

    first = torch.tensor([[9.0, 1, 1]] * 4)
    agrees(model, first, -first[:3], -first.repeat(3, 1))


def test_results_of_two_kinds_are_warned_of_and_guarded():
    def model(x):
        return x if x.sum() > 0 else None

    with pytest.warns(PtecWarning, match="on some paths, and None on others"):
        program = compiled(exported(model, rows(4), [{0: ROWS}]))
    assert_same(program.run(torch.ones(2, 3)), [torch.ones(2, 3)])
    with pytest.raises(ptec.PtecError, match="returns None here"):
        program.run(-torch.ones(2, 3))


def test_the_program_runs_in_pytorch_and_outlasts_saving(tmp_path):
    def model(x):
        assert x.isfinite().all()
        scale, kept = float(x[0, 0]), []
        for row in x:
            if row.sum() > 0:
                kept.append(row * scale)
        return torch.stack([*x[:1], x[0]]) if not kept else torch.stack(kept)

    program = exported(model, rows(4), [{0: ROWS}])
    torch.export.save(program, tmp_path / "model.pt2")
    method = Loaded(compiled(tmp_path / "model.pt2"))
    for x in rows(5, 12, 3):
        assert_same(method(x), [model(x)])
        assert_same([program.module()(x)], [model(x)])


HITS = 0
SEEN = {}
LOG = io.StringIO()


def writes_a_global(x):
    global HITS  # noqa: PLW0603
    if x.sum() > 0:
        HITS += 1
    return x * HITS


def writes_a_shared_dictionary(x):
    if x.sum() > 0:
        SEEN["loud"] = True
    return x


def writes_a_file(x):
    if x.sum() > 0:
        LOG.write("loud")
    return x


def advances_an_iterator(x):
    scales = iter([1, 2, 3])
    if x.sum() > 0:
        next(scales)
    return x * next(scales)


def changes_a_shape_in_place(x):
    y = x * 2
    if x.sum() > 0:
        y.t_()
    return y


def writes_to_what_may_be_a_copy(x):
    square = x.T @ x
    y = square * 1 if x.sum() > 0 else (square * 2).T
    y.contiguous().add_(1)
    return y


def makes_a_key_of_a_number(x):
    return x * {"0": 2}.get(f"{int(x[0].argmax())}", 3) if x.sum() > 0 else x


def writes_to_one_of_two_views(x):
    y = x * 2
    row = y[0] if x.sum() > 0 else y[-1]
    row += 1
    return y


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (writes_a_global, "(HITS += 1): 'HITS', which a global"),
        (writes_a_shared_dictionary, """(SEEN["loud"] = True): 'loud'"""),
        (writes_a_file, """(LOG.write("loud")): a StringIO is written"""),
        (advances_an_iterator, "(next(scales)): a list_iterator is written or advanced"),
        (changes_a_shape_in_place, "shape is changed in place"),
        (writes_to_what_may_be_a_copy, "and later uses another"),
        (makes_a_key_of_a_number, "is made into text"),
        (writes_to_one_of_two_views, "(row += 1), and later uses another"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_its_line(model, words):
    assert words in refusal(model)
    assert (HITS, SEEN) == (0, {})


def test_opening_a_file_under_a_condition_is_refused(tmp_path):
    def model(x):
        if x.sum() > 0:
            (tmp_path / "log").write_text("loud")
        return x

    assert "a file is written under a condition" in refusal(model)
    assert not (tmp_path / "log").exists()


def test_a_function_without_source_is_refused():
    scope = {}
    exec(compile("def hidden(x):\n    return x if x.sum() > 0 else -x", "gone.py", "exec"), scope)
    assert "gone.py:2: hidden tests a tensor's values" in refusal(scope["hidden"])


def test_a_model_that_tells_export_apart_is_refused():
    def model(x):
        if x.sum() > -99:
            return x + torch.compiler.is_exporting()
        return x

    assert "differs from eager's on the example" in refusal(model)
