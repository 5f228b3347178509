"""What the variable-length kernels compute, as their documentation has it. The real ones need their devices."""

import torch
import torch.nn.functional as F


def visible(ends, key_ends, left=-1, aligned_at_the_end=True):
    """For each query, the keys that it sees. `left` is how many keys before its own those are."""
    ends, key_ends = torch.as_tensor(ends), torch.as_tensor(key_ends)
    queries, keys = torch.arange(ends[-1]), torch.arange(key_ends[-1])
    example, key_example = torch.bucketize(queries, ends, right=True), torch.bucketize(keys, key_ends, right=True)
    shift = key_ends - ends if aligned_at_the_end else F.pad(key_ends - ends, (1, 0))
    distance = (queries + shift[example])[:, None] - keys
    return (example[:, None] == key_example) & (distance >= 0) & (distance <= (left if left >= 0 else len(keys)))


def varlen(q, k, v, ends, key_ends, scale, left=-1, aligned_at_the_end=True):
    """Tensors are tokens x heads x head size."""
    mask = visible(ends, key_ends, left, aligned_at_the_end)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def gradients(upstream, q, k, v, mask, scale):
    """Of `varlen`, by formula, since autograd is off inside an operator."""
    dtype, key_heads = q.dtype, k.shape[1]
    upstream, q = (x.float().unflatten(1, (key_heads, -1)) for x in (upstream, q))
    k, v = k.float(), v.float()
    weights = (torch.einsum("qhgd,khd->hgqk", q, k) * scale).masked_fill(~mask, -torch.inf).softmax(-1)
    by_weight = torch.einsum("qhgd,khd->hgqk", upstream, v)
    by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True)) * scale
    by_query = torch.einsum("hgqk,khd->qhgd", by_score, k).flatten(1, 2)
    by_key = torch.einsum("hgqk,qhgd->khd", by_score, q)
    by_value = torch.einsum("hgqk,qhgd->khd", weights, upstream)
    return tuple(x.to(dtype).contiguous() for x in (by_query, by_key, by_value))


def flash(window_error=0, aligned_at_the_end=True):
    def varlen_attn(q, k, v, offsets, key_offsets, max_q, max_k, *, scale, window_size, enable_gqa):
        assert (max_q, max_k, window_size[1]) == (offsets.diff().max(), key_offsets.diff().max(), 0)
        left = window_size[0] + window_error * (window_size[0] >= 0)
        return varlen(q, k, v, offsets[1:].long(), key_offsets[1:].long(), scale, left, aligned_at_the_end)

    return varlen_attn
