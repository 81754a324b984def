"""How the ranks find each other, and the process groups that each belongs to."""

import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from engine.config import EngineConfig
from engine.parallel.process_group import SOLO_GROUP, ProcessGroup

_TIMEOUT = timedelta(hours=1)  # a rank may wait this long for another to download and load its weights


@dataclass(frozen=True)
class Ranks:
    tp_group: ProcessGroup = SOLO_GROUP
    """All ranks. They split the MLPs and the experts."""
    attn_tp_group: ProcessGroup = SOLO_GROUP
    """Consecutive ranks that hold the same requests. They split attention, the embedding and the LM head."""
    dp_group: ProcessGroup = SOLO_GROUP
    """One rank of each attention group, at this rank's place in it. Its `rank` is the attention group's number."""
    ep_size: int = 1

    @classmethod
    def describe(cls, tp_size: int, attn_dp_size: int = 1, ep_size: int = 1) -> "Ranks":
        """Rank 0 of a layout, without connections: enough to check a split and to count bytes."""
        return cls(
            tp_group=ProcessGroup(size=tp_size),
            attn_tp_group=ProcessGroup(size=tp_size // attn_dp_size),
            dp_group=ProcessGroup(size=attn_dp_size),
            ep_size=ep_size,
        )

    @classmethod
    def join(cls, config: EngineConfig, rank: int, store: dist.Store, device: torch.device) -> "Ranks":
        """Connect to the other ranks, once in a process. Returns when all have arrived."""
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=config.tp_size, timeout=_TIMEOUT)
        tp_group = ProcessGroup(rank, config.tp_size, dist.group.WORLD)

        def own_group(groups: list[list[int]]) -> ProcessGroup:
            if len(groups) == 1:
                return tp_group
            if len(groups) == config.tp_size:
                return SOLO_GROUP
            handle, _ = dist.new_subgroups_by_enumeration(groups, timeout=_TIMEOUT)
            return ProcessGroup(dist.get_rank(handle), len(groups[0]), handle)

        grid = torch.arange(config.tp_size).view(config.groups, -1)
        return cls(tp_group, own_group(grid.tolist()), own_group(grid.T.tolist()), config.ep_size)

    @property
    def moe_ep_group(self) -> ProcessGroup:
        """Decides which experts this rank holds."""
        return ProcessGroup(self.tp_group.rank // self.moe_tp_group.size, self.ep_size)

    @property
    def moe_tp_group(self) -> ProcessGroup:
        """Decides which part of each of those experts this rank holds."""
        size = self.tp_group.size // self.ep_size
        return ProcessGroup(self.tp_group.rank % size, size)


ONE_RANK = Ranks()


def open_store(host: str) -> dist.TCPStore:
    """The rendezvous store, on a free port of `host`. By default torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_store(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, timeout=_TIMEOUT)
