"""What the variable-length kernels compute, as their documentation has it. The real ones need their devices."""

import torch
import torch.nn.functional as F


def varlen(q, k, v, ends, key_ends, scale, left=-1, aligned_at_the_end=True):
    """Tensors are tokens x heads x head size. `left` is how many keys before its own a query sees."""
    ends, key_ends = torch.as_tensor(ends), torch.as_tensor(key_ends)
    queries, keys = torch.arange(len(q)), torch.arange(len(k))
    example, key_example = torch.bucketize(queries, ends, right=True), torch.bucketize(keys, key_ends, right=True)
    shift = key_ends - ends if aligned_at_the_end else F.pad(key_ends - ends, (1, 0))
    distance = (queries + shift[example])[:, None] - keys
    visible = (example[:, None] == key_example) & (distance >= 0) & (distance <= (left if left >= 0 else len(k)))
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True).transpose(0, 1)


def flash(window_error=0, aligned_at_the_end=True):
    def varlen_attn(q, k, v, offsets, key_offsets, max_q, max_k, *, scale, window_size, enable_gqa):
        assert (max_q, max_k, window_size[1]) == (offsets.diff().max(), key_offsets.diff().max(), 0)
        left = window_size[0] + window_error * (window_size[0] >= 0)
        return varlen(q, k, v, offsets[1:].long(), key_offsets[1:].long(), scale, left, aligned_at_the_end)

    return varlen_attn
