"""What a Gated DeltaNet layer keeps of a request, in place of KV."""

from typing import NamedTuple

from torch import Tensor


class RecurrentState(NamedTuple):
    """One layer's. The first entries are the slots', and the rest are saved for the prefix cache.

    An entry is never cleared: a request of length 0 reads nothing. The pad slot neither reads nor writes (I6).
    """

    states: Tensor  # [entries, value heads, key dim, value dim] float32
    inputs: Tensor  # [entries, ring, channels]: the convolution's last inputs, each at its position modulo `ring`
    save_points: (
        Tensor  # [slots, MARKS, 2] int32: lengths, ascending or 0, at which a prefill saves itself, and the entries
    )
