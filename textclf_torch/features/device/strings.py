"""Strings as ranges of a tensor of UTF-8 bytes, and collision-free ids for them."""

from itertools import count
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from textclf_torch.features.ngrams.lexicon import PADDING

# Odd 64-bit multipliers, written as signed because tensors are. Products wrap around.
_GOLDEN, _SCRAMBLE = 0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64


class Spans(NamedTuple):
    """String i is `data[starts[i]:ends[i]]`. No string is empty, and `data` ends in padding."""

    data: Tensor
    starts: Tensor
    ends: Tensor

    def take(self, rows: Tensor) -> "Spans":
        return Spans(self.data, self.starts[rows], self.ends[rows])

    def packed(self, margin: int = 0) -> tuple[Tensor, Tensor]:
        """Return the strings end to end, with `margin` spaces around each, and their offsets."""
        sizes = self.ends - self.starts
        offsets, (owners, steps) = bounds_of(sizes + 2 * margin), expand_runs(sizes)
        data = self.data.new_full((len(owners) + 2 * margin * len(sizes) + PADDING,), ord(" "))
        data[offsets[owners] + margin + steps] = self.data[self.starts[owners] + steps]
        return data, offsets


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


def positions(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def bounds_of(sizes: Tensor) -> Tensor:
    """Return the start of each run of these sizes, followed by the end of the last run."""
    return F.pad(sizes.cumsum(0), (1, 0))


def expand_runs(sizes: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For runs of these sizes end to end, return each item's run and its position in that run."""
    bounds = bounds_of(sizes)
    total = int(bounds[-1]) if total is None else total
    owners = torch.repeat_interleave(sizes.long(), output_size=total)
    return owners, torch.arange(total, device=sizes.device) - bounds[owners]


def distinct(strings: Spans) -> tuple[Spans, Tensor]:
    """Return the distinct strings, and each string's id among them.

    Strings are grouped by a hash, and each is compared with its group's representative. Those that
    differ are grouped again by another hash, so two different strings never share an id.
    """
    chosen, ids, differing = _group(strings, 0)
    for salt in count(1):
        if not len(differing):
            break
        more, more_ids, left = _group(strings.take(differing), salt)
        ids[differing] = more_ids + len(chosen)
        chosen, differing = torch.cat([chosen, differing[more]]), differing[left]
    return strings.take(chosen), ids


def _group(strings: Spans, salt: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the groups' representatives, each string's group, and the strings that collided."""
    sizes = strings.ends - strings.starts
    n_words = (sizes + 7) // 8
    bounds, (owners, steps) = bounds_of(n_words), expand_runs(n_words)
    # Read eight bytes as one word. The shift drops the bytes past the string's end.
    words = strings.data.unfold(0, 8, 1)[strings.starts[owners] + 8 * steps]
    words = words.contiguous().view(torch.int64)[:, 0]
    words <<= 8 * (8 * steps + 8 - sizes[owners]).clamp_(min=0)
    hashes = bounds_of(_mix(words + (steps + salt) * _GOLDEN))[bounds].diff() + sizes
    groups, ids = hashes.unique(return_inverse=True)
    chosen = torch.empty_like(groups).scatter_(0, ids, torch.arange(len(ids), device=ids.device))
    representatives = chosen[ids]
    theirs = words[(bounds[representatives][owners] + steps).clamp_(max=len(words) - 1)]
    differs = (sizes != sizes[representatives]).index_fill_(0, owners[words != theirs], True)
    return chosen, ids, positions(differs)


def _mix(values: Tensor) -> Tensor:
    for _ in range(2):
        values = (values ^ high_half(values)) * _SCRAMBLE
    return values ^ high_half(values)


def high_half(values: Tensor) -> Tensor:
    """Shift right by 32 bits, as if the numbers had no sign."""
    return (values >> 32) & 0xFFFFFFFF
