"""What a Gated DeltaNet layer keeps for each request, in place of KV."""

from typing import NamedTuple

from torch import Tensor


class RecurrentState(NamedTuple):
    """One layer's pool. The first entries belong to the slots, and the rest hold states saved for the prefix cache.

    An entry is never cleared, because a request of length 0 does not read its entry. Pad rows belong to slot 0, whose
    entry is neither read nor written.
    """

    # [entries, value heads, key dim, value dim] float32
    states: Tensor
    # [entries, ring size, channels]: the convolution's latest inputs, each at its position modulo the ring size
    conv_inputs: Tensor
    # [slots, save points, 2] int32: a length at which a prefill saves its state, and the entry that receives it.
    # A slot's lengths ascend, and 0 means that the save point is unused.
    save_points: Tensor
