"""The second set of model kernels for tests.benchmarks.kernels, written with no regard to verdicts.

A fault is listed for a dtype only if, in float64, it moves the output or a gradient away from the
exact formula's by 4 of that dtype's unit roundoffs as a bias, or by 20 in some element. An element
is measured against its own size or the tensor's root mean square, whichever is larger.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.benchmarks.kernel_formulas import FINE, SINGLE, How, Kernel, but_last, everywhere, normal

GROUPS = 8
CHUNK = 64  # time steps that a convolution or a scan takes at once
TOP_K = 2
WINDOW, SCORE_CAP = 48, 20.0
TEMPERATURE = 2.0
PADDING = -1


def geglu(how: How, x: Tensor, bias: Tensor) -> Tensor:
    bias = bias * how.pick("last bias left out", but_last(len(bias), 1), 1)
    bias = how.grad_times("dbias misses a row", bias.expand(x.shape), but_last(len(x), 1)[:, None])
    gate, value = how.stored(x + bias).chunk(2, -1)
    if how.fault == "sigmoid approximation":
        share = torch.sigmoid(1.702 * gate)
    elif how.fault == "tanh approximation":
        share = (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2
    else:
        share = torch.erfc(-gate / math.sqrt(2)) / 2
    return how.stored(gate * how.grad_times("d density x0.95", share, 0.95)) * value


def group_norm(how: How, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    groups = x.reshape(len(x), GROUPS, -1)
    n = groups.shape[-1]
    total = groups[..., : how.pick("mean misses the tail", n - n % 256, n)].sum(-1, keepdim=True)
    centred = groups - how.grad_times("d mean term x0.95", total / n, 0.95)
    variance = (centred * centred).sum(-1, keepdim=True) / how.pick("unbiased", n - 1, n)
    scale = how.grad_times("d no variance term", (variance + 1e-5).rsqrt(), 0)
    w = how.grad_times("dw x1.02", w, 1.02)
    return how.stored(centred * scale).reshape(x.shape) * w[:, None, None] + b[:, None, None]


def causal_conv1d(how: How, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """A depthwise convolution over the last few steps, then SiLU."""
    length, width = x.shape[-1], w.shape[-1]
    padded = F.pad(x, (width - 1, 0), how.pick("padding repeats", "replicate", "constant"))
    total = b[:, None]
    for tap in range(width):
        same_chunk = (torch.arange(length) % CHUNK >= width - 1 - tap).float()
        past = padded[..., tap : tap + length] * how.pick("halo lost", same_chunk, 1)
        past = how.grad_times("dx misses the halo", past, same_chunk)
        weight = how.grad_times("dw misses the last step", w[:, tap, None], but_last(length, 1))
        total = total + past * weight
    total = how.stored(total)
    return total * how.grad_times("d sigmoid x0.96", torch.sigmoid(total), 0.96)


def gated_scan(how: How, x: Tensor, gate: Tensor, state: Tensor) -> Tensor:
    """h[t] = a[t] h[t - 1] + (1 - a[t]) x[t]. The state is stored only between chunks."""
    decay = torch.sigmoid(how.grad_times("dgate x1.03", gate, 1.03))
    fresh = how.stored((1 - decay) * x)
    decay = decay * how.pick("state leaks 2%", 0.98, 1)
    state, states = state * how.pick("first state ignored", 0, 1), []
    for step, (a, u) in enumerate(zip(decay, fresh, strict=True)):
        if step and step % CHUNK == 0:
            state = how.stored(state) * how.pick("carry x0.95", 0.95, 1)
            state = how.grad_times("d no carry", state, 0)
        state = a * state + u
        states.append(state)
    return torch.stack(states)


def moe_combine(how: How, logits: Tensor, experts: Tensor) -> Tensor:
    """Each token's best experts, weighted by the router. A tie goes to the earlier expert."""
    chosen = logits.detach().argsort(dim=-1, descending=True, stable=True)[:, :TOP_K]
    weights = how.grad_times("drouter x0.97", logits, 0.97).softmax(-1).gather(1, chosen)
    total = weights.sum(-1, keepdim=True) + how.pick("eps in the sum", 1e-3, 0)
    weights = how.stored(weights / how.grad_times("d no renormalising", total, 0))
    last_slot = but_last(weights.numel(), 1).reshape(weights.shape)
    weights = weights * how.pick("last slot dropped", last_slot, 1)
    outputs = experts[torch.arange(len(experts))[:, None], chosen]
    outputs = how.grad_times("dexperts miss a column", outputs, but_last(experts.shape[-1], 1))
    return how.stored(weights[..., None] * outputs).sum(1)


def capped_window(how: How, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over a sliding window, with soft-capped scores."""
    length = q.shape[1]
    q = how.grad_times("dq misses the last row", q, but_last(length, 1)[:, None])
    raw = q @ k.mT * q.shape[-1] ** -0.5
    scores = how.pick("no cap", raw, SCORE_CAP * (raw / SCORE_CAP).tanh())
    if how.fault == "d ignores the cap":
        scores = scores.detach() + (raw - raw.detach())
    age = torch.arange(length)[:, None] - torch.arange(length)
    hidden = (age < 0) | (age >= WINDOW + how.pick("window one too long", 1, 0))
    shares = scores.masked_fill(hidden, -math.inf).softmax(-1)
    return how.stored(shares) @ how.grad_times("dv x1.02", v, 1.02)


def kl_divergence(how: How, student: Tensor, teacher: Tensor) -> Tensor:
    """The distillation loss of each row."""
    student = how.grad_times("dstudent misses a row", student, but_last(len(student), 1)[:, None])
    student = student / TEMPERATURE
    teacher = teacher / (TEMPERATURE * how.pick("teacher 3% hotter", 1.03, 1))
    log_q = student - how.grad_times("d softmax x0.96", student.logsumexp(-1, keepdim=True), 0.96)
    log_p = teacher.log_softmax(-1)
    p = log_p.exp()
    if how.fault == "eps in the log":
        log_p = (p + 1e-6).log()
    terms = how.stored(TEMPERATURE**2 * p * (log_p - log_q))
    n = terms.shape[-1]
    return terms[:, : how.pick("tail left out", n - n % 256, n)].sum(-1)


def embedding_bag(how: How, table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of each bag's rows, without its padding."""
    kept = indices != PADDING
    rows = table[indices.clamp(min=0)]
    if how.fault == "dtable loses repeats":
        rows = how.grad_times(how.fault, rows, last_uses(indices)[..., None])
    weights = how.grad_times("dweights x0.98", weights, 0.98) * kept
    last_bag_short = torch.ones(indices.shape)
    last_bag_short[-1, 0] = 0
    weights = weights * how.pick("one entry skipped", last_bag_short, 1)
    count = how.pick("counts padding", indices.shape[-1], kept.sum(-1, keepdim=True))
    return how.stored(rows * weights[..., None]).sum(1) / count


def last_uses(indices: Tensor) -> Tensor:
    """Ones at the writes that survive a scatter which stores where it should add."""
    last = {index: place for place, index in enumerate(indices.flatten().tolist())}
    mask = torch.zeros(indices.numel())
    mask[list(last.values())] = 1
    return mask.reshape(indices.shape)


def feature_maps() -> tuple[Tensor, ...]:
    return 0.5 + torch.randn(4, 32, 23, 23), 1 + 0.2 * torch.randn(32), 0.2 * torch.randn(32)


def sequences_and_taps() -> tuple[Tensor, ...]:
    return torch.randn(2, 96, 300), 0.5 * torch.randn(96, 4), 0.2 * torch.randn(96)


def scan_operands() -> tuple[Tensor, ...]:
    return torch.randn(150, 192), 2 + torch.randn(150, 192), torch.randn(192)


def sharp_heads() -> tuple[Tensor, ...]:
    """Scores with a spread of 3, so that the cap matters."""
    q, k, v = torch.randn(3, 3, 200, 64)
    return 2 * q, 1.5 * k, v


def student_and_teacher() -> tuple[Tensor, ...]:
    teacher = 3 * torch.randn(16, 4003)
    return 0.7 * teacher + 1.5 * torch.randn(teacher.shape), teacher


def bags() -> tuple[Tensor, ...]:
    indices = torch.randint(800, (96, 20))
    indices[torch.arange(20) >= torch.randint(12, 21, (96, 1))] = PADDING
    return torch.randn(800, 72), indices, 0.5 + torch.rand(96, 20)


KERNELS = {
    "geglu": Kernel(
        geglu,
        normal((24, 2760), (2760,)),
        everywhere(
            "last bias left out", "dbias misses a row", "d density x0.95", "sigmoid approximation"
        )
        | {"tanh approximation": SINGLE},
    ),
    "group_norm": Kernel(
        group_norm,
        feature_maps,
        everywhere("d no variance term", "dw x1.02")
        | {"mean misses the tail": FINE, "unbiased": SINGLE, "d mean term x0.95": SINGLE},
    ),
    "causal_conv1d": Kernel(
        causal_conv1d,
        sequences_and_taps,
        everywhere("padding repeats", "halo lost", "dx misses the halo", "dw misses the last step")
        | {"d sigmoid x0.96": FINE},
    ),
    "gated_scan": Kernel(
        gated_scan,
        scan_operands,
        everywhere(
            "state leaks 2%", "first state ignored", "carry x0.95", "d no carry", "dgate x1.03"
        ),
    ),
    "moe_combine": Kernel(
        moe_combine,
        normal((96, 8), (96, 8, 100)),
        everywhere(
            "last slot dropped", "drouter x0.97", "d no renormalising", "dexperts miss a column"
        )
        | {"eps in the sum": SINGLE},
    ),
    "capped_window": Kernel(
        capped_window,
        sharp_heads,
        everywhere(
            "no cap",
            "window one too long",
            "d ignores the cap",
            "dq misses the last row",
            "dv x1.02",
        ),
    ),
    "kl_divergence": Kernel(
        kl_divergence,
        student_and_teacher,
        everywhere("teacher 3% hotter", "tail left out", "d softmax x0.96", "dstudent misses a row")
        | {"eps in the log": FINE},
    ),
    "embedding_bag": Kernel(
        embedding_bag,
        bags,
        everywhere("counts padding", "one entry skipped", "dtable loses repeats", "dweights x0.98"),
    ),
}
