import torch


class Maker:
    """Seeded tensors in the dtype that exercises a device's kernels, and a comparison to suit it."""

    def __init__(self, device):
        self.device, self.dtype = str(device), torch.float32 if device.kind == "cpu" else torch.float16
        self.tolerance = 2e-5 if device.kind == "cpu" else 4e-3
        torch.manual_seed(0)

    def __call__(self, *shape, grad=True):
        return torch.randn(shape).to(self.device, self.dtype).requires_grad_(grad)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def assert_close(self, actual, expected, rival=None):
        """`rival` is torch's own result in this dtype, whose error a failure also reports."""
        assert actual.shape == expected.shape
        actual, expected = (each.detach().cpu().double() for each in (actual, expected))
        if expected.numel():
            error = (actual - expected).abs().max() / max(expected.abs().max(), 1)
            of_rival = None if rival is None else (rival.cpu() - expected).abs().max() / max(expected.abs().max(), 1)
            assert error <= self.tolerance, f"off by {error:.2g} in {list(actual.shape)}; torch is off by {of_rival}"

    def assert_same_function(self, ours, theirs, *inputs):
        """In results and gradients. `theirs` runs in float64 on the CPU."""
        for pair in zip(
            results_and_gradients(ours, inputs), results_and_gradients(theirs, in_float64(inputs)), strict=True
        ):
            self.assert_close(*pair)


class Recorded(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects the calls of oprkit's ops, with their arguments as the public functions build them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "oprkit":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def in_float64(tensors):
    dtypes = (torch.float64 if x.is_floating_point() else x.dtype for x in tensors)
    return [
        x.detach().to("cpu", dtype).requires_grad_(x.requires_grad) for x, dtype in zip(tensors, dtypes, strict=True)
    ]


def results_and_gradients(function, inputs, parameters=()):
    results = function(*inputs)
    results = [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
    # Not a pattern: one whose period is the sequence's length cancels every bias's gradient to zero.
    draws = torch.Generator().manual_seed(1)
    loss = sum((x.float() * torch.randint(-2, 3, x.shape, generator=draws).to(x.device)).sum() for x in results)
    leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
    return [*results, *(torch.autograd.grad(loss, leaves) if leaves else ())]


def plain_weights(q, k, bias=None, causal=False, window=(-1, -1), scale=None, softcap=0.0, slopes=None, sinks=None):
    """On [batch, tokens, heads, head_size], anchored bottom-right."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(q.shape[2] // k.shape[2], 2))
    scores = scores * (scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - (k.shape[1] - q.shape[1])
    scores = scores + (0 if bias is None else bias) - (0 if slopes is None else slopes[:, None, None] * distance.abs())
    left, right = window[0], 0 if causal else window[1]
    scores = scores.masked_fill((left >= 0) & (distance < -left) | (right >= 0) & (distance > right), -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]


def plain_attention(q, k, v, *bias, **options):
    values = v.repeat_interleave(q.shape[2] // v.shape[2], 2)
    return torch.einsum("bhqk,bkhd->bqhd", plain_weights(q, k, *bias, **options), values)
