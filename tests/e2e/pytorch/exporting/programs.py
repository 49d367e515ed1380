"""What a single operator does not show: aliasing, state, symbolic sizes, subgraphs, promotion and layers."""

import torch
import torchvision
from functorch.experimental import control_flow
from torch import nn, randn
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.nn import functional as F

from tests.e2e.pytorch.exporting.cases import Case, Function, stirred

ROWS = {}
BATCH, LENGTH = Dim("batch", min=1, max=6), Dim("length", min=3, max=20)


def cases():
    return ((name, make, True) for name, make in ROWS.items())


def row(name, function, *shapes, dims=None, later=(), **members):
    """An input is a tensor, or the shape of a random one. `later` has the inputs of further runs."""

    def tensors(given):
        return tuple(randn(each) if isinstance(each, tuple) else each for each in given)

    ROWS[name] = lambda: Case(stirred(Function(function, **members)), tensors(shapes), dims, list(map(tensors, later)))


def program(*shapes, **options):
    return lambda function: row(function.__name__, function, *shapes, **options)


def layer(name, module, *shapes, **options):
    row(name, lambda m, *inputs: m.layer(*inputs), *shapes, layer=module, **options)


def integers(*shape, low=-5, high=6, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


@program((4, 6))
def writes_through_views(m, x):
    y = x * 2
    early, flat = y[1:3], y.view(-1)
    y.t()[::2].add_(1)
    y.unsqueeze(0).permute(2, 0, 1)[1, 0, 2:] = 7
    y.diagonal(1).mul_(3)
    y.split([1, 5], 1)[1].unbind(0)[3].neg_()
    y.chunk(2)[0].narrow(1, 2, 2).clamp_(-1, 1)
    y.unflatten(1, (2, 3)).movedim(2, 0)[2].zero_()
    return early + 0, flat + 0, y


@program((4, 6))
def views_or_copies(m, x):
    y = x + 1
    copies = [
        y.t().reshape(-1),
        y.t().contiguous(),
        y.double(),
        y.clone(),
        y[:, :3].flatten(),
        y.to(y.dtype, copy=True),
    ]
    views = [y.reshape(-1), y.contiguous(), y.float(), y.detach(), y[:, ::2].reshape(-1), F.dropout(y, 0.5, False)]
    for at, each in enumerate(copies + views):
        each.mul_(1 + at / 8)
    return y, *(each + 0 for each in copies + views)


@program((3, 4), integers(3, 4))
def in_place_keeps_the_dtype(m, x, n):
    y, k = x.half(), n.int()
    y += x
    k *= n
    k //= 3
    flags = x > 0
    flags &= n > 0
    flags |= x < -1
    z = x.clone()
    z[flags] = 2.5
    z[:, 0] = n[:, 1]
    z[torch.tensor([0, 2]), torch.tensor([1, 3])] += 1
    z[1:, [2, 1]] = x[:2, :2]
    return y, k, flags, z, x.clone().gt_(0), x.clone().t_().unsqueeze_(1).add_(1)


@program((3, 4))
def write_to_an_input(m, x):
    x[0] += 1
    return x * 2


@program((3, 4))
def out_argument(m, x):
    y = torch.zeros(2, 3, 4)
    torch.add(x, x, out=y[1])
    return y


@program((4, 6))
def strided_views(m, x):
    y = x + 1
    windows, wide = y.unfold(1, 3, 2), y[0].expand(2, 6)
    y.as_strided((2, 2), (6, 2), 1).add_(5)
    return windows + 0, wide + 0, y.t().as_strided((3, 2), (1, 6)), y[1:].as_strided((2, 3), (3, 1))


@program((2, 3), later=[[(2, 3)]] * 2, total=torch.ones(2, 3), steps=torch.tensor(0), cache=torch.zeros(4, 3))
def mutated_buffers(m, x):
    m.total.mul_(0.5).add_(x)
    m.cache.index_copy_(0, m.steps[None], x[:1])
    m.cache[3, 1:] += 1
    m.steps += 1
    return m.total * m.steps, m.cache.sum(0)


@program((3,), later=[[(3,)]] * 2, last=torch.ones(3))
def assigned_buffer(m, x):
    y = m.last - x
    m.last = x * 2
    return y


@program((3,), later=[[(3,)]] * 2, total=torch.ones(3))
def buffer_written_without_grad(m, x):
    with torch.no_grad():
        m.total[1:] += x[1:]
    return m.total * x


@program((3, 4), later=[[torch.ones(3, 4)], [-torch.ones(3, 4)]], fc=nn.Linear(4, 4))
def cond(m, x):
    def then(x):
        return m.fc(x), torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (x,))

    return torch.cond(x.sum() > 0, then, lambda x: (x * 2, x.exp()), (x,))


@program((3, 4), dims=({0: BATCH},), later=[[(1, 4)], [(6, 4)]])
def cond_on_a_size(m, x):
    return torch.cond(x.shape[0] > 4, lambda x: x + x.shape[0], lambda x: x.cos(), (x,))


@program(torch.full((3,), 1.5), later=[[torch.full((3,), 30.0)]])
def while_loop(m, x):
    return torch.while_loop(lambda n, y: y.sum() < 50, lambda n, y: (n + 1, y * 2), (torch.tensor(0), x))


@program((3, 8), fc=nn.Linear(8, 8), out=nn.Linear(8, 4))
def autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = m.fc(x).relu()
        with torch.autocast("cpu", enabled=False):
            z = m.out(x)
        w = y @ x.t()
    with torch.no_grad():
        v = x.sin()
    return y, z, w, v


layer("bfloat16", nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).bfloat16(), randn(3, 8).bfloat16())
layer("float16", nn.Sequential(nn.Conv1d(2, 3, 3), nn.SiLU(), nn.Softmax(1)).half(), randn(1, 2, 8).half())
layer("float64", nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Softmax(1)).double(), randn(3, 8).double())


@program((3, 4), integers(3, 4), integers(3, 4, low=0, dtype=torch.uint8), integers(4, dtype=torch.int8))
def promotion(m, x, n, u, c):
    wide, flags = torch.tensor(2.5, dtype=torch.float64), x > 0
    sums = x + wide, n * 0.5, u + c, u * 100, flags + flags, flags * 3, u + torch.tensor(300), x.half() * wide, n / u
    tests = (
        n > 0.5,
        u == c,
        u < torch.tensor(2.5),
        n == 2.0,
        flags == 1,
        x.half() > 0.1,
        u > -1,
        c < 200,
        n.int() < n.sum(),
    )
    others = torch.cat([x, n]), torch.where(flags, n, 0.5), n.clamp(0.5, 2), 2**u, n.sqrt(), u.sum(), flags.cumsum(0)
    return *sums, *tests, *others, x.half() * 1e-9 * 1e3, n.float().mean(dtype=torch.float64), -u, 1 - u


@program((2, 5, 4), dims=({0: BATCH, 1: LENGTH},), later=[[(1, 3, 4)], [(6, 20, 4)]])
def symbolic_sizes(m, x):
    b, n, _ = x.shape
    y = x.clone()
    y[:, 1:, :2] = x[:, :-1, 2:] / n
    y.view(b * n, 4)[:, 3] += 1
    mask = torch.ones(n, n).tril() + torch.arange(n)
    moved = x.flip(1).roll(1, 1).repeat(1, 2, 1), F.pad(x, (0, 0, 1, n)), x.transpose(0, 1).reshape(n, -1), x[:, n - 1]
    return y, mask @ x, *moved, x.var(1), x.new_full((b, 2), n), x * n**-0.5, x.repeat_interleave(2, 1), x.cumsum(1)


row("derived_sizes", lambda m, x, y, z: (x[1:] + y, z.view(-1, 2).sum(1) * y), (6,), (5,), (10,),
    dims=({0: LENGTH + 1}, {0: LENGTH}, {0: 2 * LENGTH}), later=[[(4,), (3,), (6,)]])  # fmt: skip
row("multiple_of_four", lambda m, x: x.view(-1, 4).sum(1), (16,), dims=({0: 4 * LENGTH},), later=[[(80,)]])
row("unbounded", lambda m, x: x.softmax(0), (5, 2), dims=({0: Dim.DYNAMIC},), later=[[(9, 2)]])


@program((1, 2, 8, 12), dims=({2: 2 * LENGTH, 3: Dim("w", min=6, max=30)},), later=[[(1, 2, 14, 7)]])
def symbolic_images(m, x):
    half = F.max_pool2d(x, 2)
    resized = F.interpolate(half, x.shape[2:], mode="bilinear"), F.interpolate(x, scale_factor=2)
    return *resized, F.adaptive_avg_pool2d(x, 1), F.group_norm(x, 2), F.interpolate(half, x.shape[2:])


@program((4, 5), later=[[(4, 5)]])
def sizes_from_the_data(m, x):
    count = (x > 0).sum().item()
    return (
        x[x > 0] * 2,
        torch.nonzero(x < 0),
        x[x[:, 0] > 0].sum(0),
        x * count,
        x.masked_select(x > 1),
        *torch.where(x > 1),
    )


row("constant_arguments", lambda m, x, n, flag: (x * n if flag else x, None, x, x), (3,), 4, True)
layer("tied", nn.Sequential(table := nn.Embedding(9, 4), head := nn.Linear(4, 9)), integers(2, 3, low=0))
head.weight = table.weight
layer("channels_last", nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), (1, 3, 6, 6))
layer("lstm", nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), (2, 5, 3))
layer("lstm_without_bias", nn.LSTM(3, 4, bias=False), (5, 3))
layer("lstm_projected", nn.LSTM(3, 4, proj_size=2, bidirectional=True), (5, 2, 3))
layer("lstm_dynamic", nn.LSTM(3, 4), (5, 2, 3), dims=({1: BATCH},), later=[[(5, 6, 3)]])
layer("gru", nn.GRU(3, 4, 2, bidirectional=True), (5, 2, 3), (4, 2, 4))
layer("rnn_tanh", nn.RNN(3, 4, 2), (5, 2, 3))
layer("rnn_relu", nn.RNN(3, 4, nonlinearity="relu", bidirectional=True), (5, 2, 3))
layer("lstm_cell", nn.LSTMCell(3, 4), (2, 3))
layer("gru_cell", nn.GRUCell(3, 4), (2, 3), (2, 4))
layer("rnn_cell", nn.RNNCell(3, 4, bias=False), (2, 3), (2, 4))
layer("multihead", nn.MultiheadAttention(8, 2, batch_first=True), (2, 3, 8), (2, 5, 8), (2, 5, 8))
layer("transformer", nn.Transformer(8, 2, 1, 1, 16, batch_first=True), (2, 5, 8), (2, 3, 8))
layer("weight_norm", nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 4, 3), dim=2), (1, 2, 7))
layer("spectral_norm", nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), (2, 3))
layer("batch_statistics", nn.BatchNorm2d(3, track_running_stats=False), (2, 3, 4, 4))
layer("running_instance_norm", nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 4))
layer("circular_padding", nn.Conv2d(2, 2, (3, 4), padding="same", padding_mode="circular"), (1, 2, 5, 5))


@program((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6))
def attention(m, q, k, v):
    allowed = torch.ones(3, 5, dtype=torch.bool).tril(-1)
    masks = [None, allowed, torch.zeros(2, 1, 3, 5).masked_fill(~allowed, -torch.inf), q[..., :5]]
    results = [F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True) for mask in masks]
    return *results, F.scaled_dot_product_attention(q[:, :2], k, v, is_causal=True, scale=0.3)


@program((1, 2, 7, 10))
def resizing(m, x):
    sizes = [{"size": (3, 23)}, {"size": (14, 2)}, {"size": (1, 5)}, {"scale_factor": (1.7, 0.6)}, {"scale_factor": 2}]
    sizes.append({"scale_factor": (1.3, 2.3)})
    modes = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")]
    modes += [{"mode": mode, "align_corners": flag} for mode in ("bilinear", "bicubic") for flag in (False, True)]
    modes += [{"mode": mode, "antialias": True} for mode in ("bilinear", "bicubic")]
    return [F.interpolate(x, **size, **mode) for size in sizes for mode in modes]


@program(torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 1e-9, -2.5, 2.5, 100, -100]))
def special_values(m, x):
    smooth = (
        F.softplus(x),
        F.logsigmoid(x),
        x.expm1() * 1e9,
        x.log1p() * 1e9,
        x.nan_to_num(),
        x.logaddexp(x),
        x[1:].logsumexp(0),
    )
    exact = x.round(), x.trunc(), x.sign(), x.isfinite(), x.maximum(-x.flip(0)), x % 2, x // 2, x.bool(), x**0.5, x**0
    return *smooth, *exact, x.max(), x.amin(), *x[None].max(1), x.argmax(), x.xlogy(x.flip(0)), x.atan2(x.flip(0))


@program((2, 64), (2, 3, 4))
def complex_numbers(m, x, y):
    spectrum = torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True)
    turned = torch.view_as_complex(y.view(2, 3, 2, 2)) * torch.polar(torch.ones(3, 2), y[0, :, :2])
    return (
        spectrum.abs() ** 2,
        torch.view_as_real(turned),
        torch.fft.irfft(torch.fft.rfft(x) * 2),
        torch.fft.fftn(y).real,
    )


@program(
    (1, 4, 9, 9), torch.tensor([[0, 1, 1, 6, 7], [0, 2.5, 0, 8, 4], [0, 1, 1.5, 6, 7.5]]), (1, 8, 8, 8), (3, 4, 2, 2)
)
def torchvision_ops(m, x, boxes, offset, weight):
    ops = torchvision.ops
    pooled = (
        ops.roi_align(x, boxes, 2, 0.9, 2),
        ops.roi_align(x, boxes, (2, 3), aligned=True),
        ops.roi_pool(x, boxes, 2),
    )
    return *pooled, ops.nms(boxes[:, 1:], x[0, 0, 0, :3], 0.5), ops.deform_conv2d(x, offset, weight)


@program(integers(7, low=0), torch.tensor([0, 2, 2, 5]), (6, 3), (7,))
def bags(m, indices, offsets, table, weights):
    modes = [F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]
    return *modes, F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)


@program((4, 3), (3,))
def scan_and_map(m, rows, start):
    last, each = scan(lambda total, x: (total * 0.5 + x, total - x), start, rows)
    return last, each, control_flow.map(lambda x, y: x.sin() + y, rows, start)


def by_parity(m, x):
    return x * 2 if x.shape[0] % 2 else x.view(-1, 2).sum(1)


row("guard_on_parity", by_parity, (8,), dims=({0: Dim.AUTO},), later=[[(12,)]])
layer(
    "automatic_convolutions",
    nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.AdaptiveAvgPool2d(3)),
    (2, 2, 20, 24),
    dims=({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},),
    later=[[(1, 2, 17, 30)]],
)


@program((2, 6, 4), dims=({0: BATCH, 1: Dim("length", min=5, max=20)},), later=[[(1, 5, 4)], [(5, 19, 4)]])
def operators_on_symbolic_sizes(m, x):
    b, n, _ = x.shape
    order, y = x.argsort(1), x.clone()
    y.select(1, n - 2).fill_(1)
    y.transpose(0, 1)[-1].mul_(2)
    y[x > 1] = 0
    y[torch.arange(b), order[:, 0, 0]] += x[:, 0]
    picked = x.gather(1, order), x.topk(2, 1)[0], x.unfold(1, 2, 1), *x.split([1, n - 1], 1), x[:, -2:], x[:, ::2]
    made = torch.eye(n), torch.arange(0, n, 0.5), torch.full((n,), n / 3)
    mixed = torch.einsum("bik,bjk->bij", x, x), F.scaled_dot_product_attention(x, x, x, is_causal=True), x.mT @ x
    moved = F.pad(x.mT, (1, 2), "reflect"), F.pad(x, (0, 0, 0, -n % 4)), x.flatten(0, 1), torch.stack([x, x], 2)
    return y, *picked, *made, *mixed, *moved, F.instance_norm(x.mT), x.max(1)[1], (x > 0).all(1)


@program((4, 5), later=[[-torch.ones(4, 5)]])
def nothing_selected(m, x):
    rows = x[x[:, 0] > 0]
    return (
        rows.sum(0),
        (rows > 1).any(0),
        (rows > 1).all(),
        torch.cat([rows, x]),
        torch.zeros(5).index_add(0, rows.argmax(1), rows[:, 0]),
    )


@program((3, 4), (3, 4))
def in_place_forms(m, x, y):
    forms = [
        lambda z: z.abs_().pow_(1.5).sqrt_().log1p_().div_(y).sub_(y, alpha=2).clamp_min_(-1).tanh_().pow_(y.round()),
        lambda z: (
            z.masked_fill_(y > 0, 2).addcmul_(y, y).lerp_(y, 0.3).tril_(1).cumsum_(1).remainder_(2).fill_diagonal_(5)
        ),
        lambda z: z.scatter_(1, y.argsort(1)[:, :2], y).index_fill_(0, torch.tensor([1]), 3).addmm_(y[:, :3], y),
        lambda z: F.hardswish(F.silu(F.leaky_relu(F.elu(F.relu6(z, True), inplace=True), inplace=True), True), True),
        lambda z: z.squeeze_().transpose_(0, 1).exp_().div_(2, rounding_mode="floor").fill_(y[0, 0]),
    ]
    return [form(x.clone()) for form in forms]
