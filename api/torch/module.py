"""A drop-in for torch.nn.MultiheadAttention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ..handle.errors import ArgumentError, ArgumentTypeError
from .attention_op import attention
from .common import draw_rng_state
from .plain_values import require_tensors
from .weights_op import attention_weights


def _as_bias(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """torch's boolean masks hide where they are true, and oprkit's keep."""
    if not any(mask.shape == shape for shape in shapes):
        raise ArgumentError(
            f"{name} is {list(mask.shape)}; it must be {' or '.join(str(list(each)) for each in shapes)}"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(f"{name} is {mask.dtype}; it must be boolean or float")
    return ~mask if mask.dtype == torch.bool else mask.float() if mask.dtype == torch.float64 else mask


def combine_biases(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else torch.where(first, second, -torch.inf)
    return torch.where(second, first, -torch.inf) if second.dtype == torch.bool else first + second


def _do_nothing(module: torch.nn.Module, inputs: Any) -> None:
    pass


def _padded(nested: Tensor) -> tuple[Tensor, list[int], Tensor]:
    """[batch, longest, width], the lengths, and where the padding is."""
    lengths, padded = [len(row) for row in nested.unbind()], torch.nested.to_padded_tensor(nested, 0.0)
    return padded, lengths, (torch.arange(padded.shape[1]) >= torch.tensor(lengths)[:, None]).to(padded.device)


class MultiheadAttention(torch.nn.MultiheadAttention):
    """A drop-in for `torch.nn.MultiheadAttention`, with the same constructor, call and `state_dict`.

    It takes float32, float16 and bfloat16, and differs from torch's in these ways:

    - A query with every key hidden gets zero weights, not NaN.
    - `is_causal` needs no `attn_mask`, and never hides `bias_k` or the zero key.
    - `dropout` must be below 1, and its masks are not torch's.
    - It carries an empty forward pre-hook, so that `TransformerEncoderLayer` does not bypass it in evaluation.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Project the inputs, attend, and project the result, with autograd.

        The shapes are those of `batch_first=True`. Without it the inputs and the output have their first two axes
        swapped, and unbatched ones have no batch axis. Nested tensors need `batch_first=True`, and take no masks.

        Args:
            query: `[batch, queries, embed_dim]`.
            key: `[batch, keys, kdim]`.
            value: `[batch, keys, vdim]`.
            key_padding_mask: `[batch, keys]`. A boolean one hides the keys where it is true; a float one is added to
                the scores.
            need_weights: Also return the weights, which costs a second pass and memory for all of them.
            attn_mask: `[queries, keys]` or `[batch * num_heads, queries, keys]`, boolean or float like
                `key_padding_mask`.
            average_attn_weights: Average the weights over the heads.
            is_causal: Apply a causal mask, aligned at the top left. With `attn_mask`, it promises that this is that
                mask.

        Returns:
            The pair `(output, weights)`. The output is like `query`. The weights are `[batch, queries, keys]` if
                averaged, else `[batch, num_heads, queries, keys]`, appended keys included; or None without
                `need_weights`.

        Raises:
            ArgumentError: The inputs' axes or a mask's shape are wrong, or nested tensors come with a mask.
            ArgumentTypeError: A dtype is wrong.
        """
        require_tensors(3, query=query, key=key, value=value, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        if query.is_nested:
            if not (key.is_nested and value.is_nested and self.batch_first):
                raise ArgumentError("a nested query needs a nested key and value, and batch_first=True")
            if key_padding_mask is not None or attn_mask is not None:
                raise ArgumentError("nested tensors carry their own lengths; give no key_padding_mask or attn_mask")
            return self._on_nested(query, key, value, need_weights, average_attn_weights, is_causal)
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            raise ArgumentError("query, key and value must all have 3 axes, or all 2")
        is_batched = query.ndim == 3
        q, k, v = (self._by_head(each) for each in self._project(query, key, value))
        (batch, length, heads, _), keys = q.shape, k.shape[1]
        appended = (self.bias_k is not None) + bool(self.add_zero_attn)

        # `is_causal` stands for `attn_mask` only where it does in torch. Appended keys are exempt from it.
        takes_hint = attn_mask is None or (key_padding_mask is None and not need_weights)
        bias, causal = None, is_causal and takes_hint and not appended
        if is_causal and appended and attn_mask is None:
            attn_mask = torch.ones(length, keys, dtype=torch.bool, device=q.device).triu(1)
        if attn_mask is not None and not causal:
            bias = _as_bias("attn_mask", attn_mask, (length, keys), (batch * heads, length, keys))
            bias = bias.unflatten(0, (batch, heads)) if bias.ndim == 3 else bias
        if key_padding_mask is not None:
            padding = _as_bias("key_padding_mask", key_padding_mask, (batch, keys) if is_batched else (keys,))
            bias = combine_biases(bias, padding.reshape(batch, 1, 1, keys))
        if appended:
            k, v = self._with_appended(k, self.bias_k), self._with_appended(v, self.bias_v)
            bias = None if bias is None else pad(bias, (0, appended), value=bias.dtype == torch.bool)

        options: dict[str, Any] = {"causal": causal, "alignment": "TOP_LEFT"}
        if self.training and self.dropout:
            options |= {"dropout_prob": self.dropout, "rng_state": draw_rng_state(q)}
        context = attention(q, k, v, bias, **options).flatten(2)
        context = context[0] if not is_batched else context if self.batch_first else context.transpose(0, 1)
        out = linear(context, self.out_proj.weight, self.out_proj.bias)
        if not need_weights:
            return out, None
        weights = attention_weights(q, k, bias, **options)
        weights = weights.mean(1) if average_attn_weights else weights
        return out, weights if is_batched else weights[0]

    def named_modules(self, *positional: Any, **keywords: Any) -> Any:
        """As `torch.nn.Module.named_modules`, but it first gives this module an empty forward pre-hook.

        In evaluation, `TransformerEncoderLayer` runs its own kernel on these weights unless it finds a hook among its
        modules. Adding one as it looks also covers an instance that was unpickled, or given this class afterwards.
        """
        if -1 not in self._forward_pre_hooks:
            self._forward_pre_hooks[-1] = _do_nothing
        return super().named_modules(*positional, **keywords)

    def _on_nested(
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool, average: bool, is_causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """TransformerEncoder makes these from a padded batch. The weights stay padded, as torch's do."""
        q, lengths, no_query = _padded(query)
        k, _, no_key = (q, lengths, no_query) if key is query else _padded(key)
        v = k if value is key else _padded(value)[0]
        out, weights = MultiheadAttention.forward(self, q, k, v, no_key, need_weights, None, average, is_causal)
        if weights is not None:
            weights = weights.masked_fill(no_query[:, :, None] if average else no_query[:, None, :, None], 0)
        if query.layout == torch.jagged:  # with the query's own offsets, or the two could not be added
            return torch.nested.nested_tensor_from_jagged(out[~no_query], query.offsets()), weights
        return torch.nested.as_nested_tensor([row[:n] for row, n in zip(out, lengths, strict=True)]), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self._qkv_same_embed_dim and query is key and key is value:
            return tuple(linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1))
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = self.in_proj_weight.chunk(3) if self._qkv_same_embed_dim else separate
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(linear(*each) for each in zip((query, key, value), weights, biases, strict=True))

    def _by_head(self, tensor: Tensor) -> Tensor:
        """[batch, tokens, heads, head_size]"""
        tensor = tensor.unflatten(-1, (self.num_heads, self.head_dim))
        return tensor[None] if tensor.ndim == 3 else tensor if self.batch_first else tensor.transpose(0, 1)

    def _with_appended(self, tensor: Tensor, bias: Tensor | None) -> Tensor:
        one_token = (tensor.shape[0], 1, self.num_heads, self.head_dim)
        extra = [] if bias is None else [bias.to(tensor.dtype).view(1, 1, self.num_heads, -1).expand(one_token)]
        return torch.cat([tensor, *extra, *([tensor.new_zeros(one_token)] if self.add_zero_attn else [])], 1)
