"""What the variable-length kernels compute, as their documentation has it. The real ones need their devices."""

import torch
import torch.nn.functional as F


def visible(ends, key_ends, left=-1, aligned_at_the_end=True):
    """For each query, the keys that it sees. `left` is how many keys before its own those are."""
    ends = torch.as_tensor(ends)
    key_ends = torch.as_tensor(key_ends)
    queries = torch.arange(ends[-1])
    keys = torch.arange(key_ends[-1])
    sequence_of_query = torch.bucketize(queries, ends, right=True)
    sequence_of_key = torch.bucketize(keys, key_ends, right=True)
    # From a query's index to that of its own key, for each sequence.
    shift = key_ends - ends if aligned_at_the_end else F.pad(key_ends - ends, (1, 0))
    distance = (queries + shift[sequence_of_query])[:, None] - keys
    max_distance = left if left >= 0 else len(keys)
    return (sequence_of_query[:, None] == sequence_of_key) & (distance >= 0) & (distance <= max_distance)


def varlen(q, k, v, ends, key_ends, scale, left=-1, aligned_at_the_end=True):
    """Tensors are tokens x heads x head size."""
    mask = visible(ends, key_ends, left, aligned_at_the_end)
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def gradients(grad_output, q, k, v, mask, scale):
    """Of `varlen`, by formula, since autograd is off inside an operator."""
    dtype = q.dtype
    key_heads = k.shape[1]
    grad_output, q = (x.float().unflatten(1, (key_heads, -1)) for x in (grad_output, q))
    k = k.float()
    v = v.float()
    weights = (torch.einsum("qhgd,khd->hgqk", q, k) * scale).masked_fill(~mask, -torch.inf).softmax(-1)
    grad_weights = torch.einsum("qhgd,khd->hgqk", grad_output, v)
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * scale
    grad_q = torch.einsum("hgqk,khd->qhgd", grad_scores, k).flatten(1, 2)
    grad_k = torch.einsum("hgqk,qhgd->khd", grad_scores, q)
    grad_v = torch.einsum("hgqk,qhgd->khd", weights, grad_output)
    return tuple(x.to(dtype).contiguous() for x in (grad_q, grad_k, grad_v))


def flash(window_error=0, aligned_at_the_end=True):
    def varlen_attn(q, k, v, offsets, key_offsets, max_q, max_k, *, scale, window_size, enable_gqa):
        assert (max_q, max_k, window_size[1]) == (offsets.diff().max(), key_offsets.diff().max(), 0)
        left = window_size[0]
        if left >= 0:
            left += window_error
        return varlen(q, k, v, offsets[1:].long(), key_offsets[1:].long(), scale, left, aligned_at_the_end)

    return varlen_attn
