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

    def assert_close(self, actual, expected):
        assert actual.shape == expected.shape
        actual, expected = (each.detach().cpu().double() for each in (actual, expected))
        if expected.numel():
            error = (actual - expected).abs().max() / max(expected.abs().max(), 1)
            assert error <= self.tolerance, f"off by {error:.2g} in a result of {list(actual.shape)}"

    def assert_same_function(self, ours, theirs, *inputs, extra=((), ())):
        """In results and gradients. `theirs` runs in float64 on the CPU; `extra` has each side's other leaves."""
        exact = [
            x.detach().cpu().to(torch.float64 if x.is_floating_point() else x.dtype).requires_grad_(x.requires_grad)
            for x in inputs
        ]
        found = []
        for function, arguments, others in zip((ours, theirs), (inputs, exact), extra, strict=True):
            results = function(*arguments)
            results = [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
            weights = [torch.arange(x.numel(), device=x.device).view(x.shape) * 7 % 5 - 2 for x in results]
            loss = sum((x.float() * weight).sum() for x, weight in zip(results, weights, strict=True))
            leaves = [x for x in (*arguments, *others) if x.requires_grad]
            found.append([*results, *(torch.autograd.grad(loss, leaves) if leaves else ())])
        for actual, expected in zip(*found, strict=True):
            self.assert_close(actual, expected)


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
