"""Ranks on loopback against one process: two over gloo, which may share a GPU, and one over NCCL."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import oprkit as ok
import oprkit.torch as okt
from oprkit.testing.pytest_plugin import handle_for


def check_data_parallel(rank):
    alone, x = okt.MultiheadAttention(16, 2, batch_first=True), torch.randn(4, 6, 16)
    together = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for module, data in ((alone, x), (together, x.chunk(2)[rank])):
        optimizer = torch.optim.SGD(module.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            sum(result.square().mean() for result in module(data, data, data)).backward()
            optimizer.step()
    torch.testing.assert_close(together.module.state_dict(), alone.state_dict())


def check_sequence_parallel(rank, lengths, heads, kv_heads):
    q, k, v, diff = (torch.randn(2, sum(lengths), n, 8, requires_grad=True) for n in (heads, kv_heads, kv_heads, heads))
    bias, sinks = torch.randn(heads, 1, sum(lengths), requires_grad=True), torch.randn(heads, requires_grad=True)
    options = {"causal": True, "window_left": 6, "sinks": sinks, "alibi_slopes": torch.rand(heads)}
    whole = okt.attention(q, k, v, bias, **options)
    *shards, own_diff, expected = (x.split(lengths, 1)[rank] for x in (q, k, v, diff, whole))
    out = okt.sequence_parallel_attention(
        *shards, bias, shard_lengths=None if len(set(lengths)) == 1 else lengths, **options
    )
    torch.testing.assert_close(out, expected)
    gradients = torch.autograd.grad(out, (q, k, v, bias, sinks), own_diff)
    for gradient in gradients:
        dist.all_reduce(gradient)
    torch.testing.assert_close(gradients, torch.autograd.grad(whole, (q, k, v, bias, sinks), diff))


def check_functions_see_the_whole_problems_heads(rank):
    q, slopes = torch.randn(1, 12, 4, 8), torch.rand(4)
    functions = {
        "score_mod": lambda score, b, h, i, j: score - slopes[h] * abs(i - j),
        "mask_mod": lambda b, h, i, j: abs(i - j) <= 2 * h,
    }
    own, expected = (x.chunk(2, 1)[rank] for x in (q, okt.attention(q, q, q, **functions)))
    torch.testing.assert_close(okt.sequence_parallel_attention(own, own, own, **functions), expected)
    with pytest.raises(ok.ArgumentTypeError, match="mask_mod"):
        okt.sequence_parallel_attention(own, own, own, mask_mod=lambda i, j: j <= i)


def check_dropout_differs_between_ranks():
    q = torch.randn(1, 20, 1, 8).expand(-1, -1, 2, -1)
    out = okt.sequence_parallel_attention(q, q, q, dropout_prob=0.5)
    assert not torch.equal(*out.unbind(2))


def check_training_with_sharded_sequences(rank, ranks):
    """On a GPU, the attention is in float16, on the fused kernels."""
    alone = torch.nn.Linear(32, 3 * 4 * 64)
    together, x, target = copy.deepcopy(alone), torch.randn(2, 128, 32), torch.randn(2, 128, 4, 64)
    own_x, own_target = (each.chunk(ranks, 1)[rank] for each in (x, target))
    losses = []
    for module, data, wanted in ((alone, x, target), (together, own_x, own_target)):
        attend = okt.attention if module is alone else okt.sequence_parallel_attention
        optimizer = torch.optim.SGD(module.parameters(), 2e-3)
        for _ in range(4):
            optimizer.zero_grad()
            projected = module(data).unflatten(-1, (3, 4, 64))
            out = attend(*(projected.half() if x.is_cuda else projected).unbind(2), causal=True)
            (loss := (out.float() - wanted).square().sum()).backward()
            for summed in (loss.detach(), *(each.grad for each in module.parameters())) * (module is together):
                dist.all_reduce(summed)
            optimizer.step()
            losses.append(loss.item())
    assert losses[7] < losses[4]
    torch.testing.assert_close(losses[4:], losses[:4], rtol=1e-4, atol=0)
    torch.testing.assert_close(together.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-3)


def run_rank(rank, folder, device, backend, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=180), ranks, rank)
    torch.set_default_device(device)
    torch.manual_seed(0)
    check_training_with_sharded_sequences(rank, ranks)
    if ranks == 2:
        check_data_parallel(rank)
        for problem in (((5, 5), 4, 2), ((3, 8), 4, 1), ((4, 0), 6, 3)):
            check_sequence_parallel(rank, *problem)
        check_functions_see_the_whole_problems_heads(rank)
        check_dropout_differs_between_ranks()
    dist.destroy_process_group()
    (folder / f"passed-{rank}").touch()


@pytest.mark.parametrize(("device", "backend", "ranks"), [("cpu", "gloo", 2), ("cuda", "gloo", 2), ("cuda", "nccl", 1)])
def test_ranks_equal_one_process(tmp_path, monkeypatch, pytestconfig, device, backend, ranks):
    handle_for(device)
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # where the ranks find this module
    torch.multiprocessing.spawn(run_rank, (tmp_path, device, backend, ranks), nprocs=ranks)
    assert len(list(tmp_path.glob("passed-*"))) == ranks
