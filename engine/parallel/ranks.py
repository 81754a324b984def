"""How the ranks find each other, and the teams that each is in."""

import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from engine.config import EngineConfig
from engine.parallel.process_group import SOLO_GROUP, ProcessGroup

_PATIENCE = timedelta(hours=1)  # a rank may wait this long for another to download and load its weights


@dataclass(frozen=True)
class Ranks:
    world: ProcessGroup = SOLO_GROUP
    """All ranks. They split the MLPs and the experts."""
    group: ProcessGroup = SOLO_GROUP
    """Consecutive ranks that hold the same requests. They split attention, the embedding and the head."""
    peers: ProcessGroup = SOLO_GROUP
    """The ranks at this one's place in each group, so its index is the group's number."""
    expert_shares: int = 1

    @classmethod
    def join(cls, config: EngineConfig, rank: int, store: dist.Store, device: torch.device) -> "Ranks":
        """Once in a process. Returns when every rank has come."""
        size, backend = config.tp_size, "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        world = ProcessGroup(rank, size, dist.group.WORLD)

        def own_among(teams: list[list[int]]) -> ProcessGroup:
            if len(teams) in (1, size):
                return world if len(teams) == 1 else SOLO_GROUP
            handle, _ = dist.new_subgroups_by_enumeration(teams, timeout=_PATIENCE)
            return ProcessGroup(dist.get_rank(handle), len(teams[0]), handle)

        groups = torch.arange(size).view(config.groups, -1)
        return cls(world, own_among(groups.tolist()), own_among(groups.T.tolist()), config.ep_size)

    def expert_teams(self) -> tuple[ProcessGroup, ProcessGroup]:
        """This rank's place among those that share out the experts, and among those that split each of its experts."""
        splitting = self.world.size // self.expert_shares
        return ProcessGroup(self.world.index // splitting, self.expert_shares), ProcessGroup(
            self.world.index % splitting, splitting
        )


ONE_RANK = Ranks()


def open_store(host: str) -> dist.TCPStore:
    """The meeting place, on a free port of `host`. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=_PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_store(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, timeout=_PATIENCE)
