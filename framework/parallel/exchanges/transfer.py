"""A message to one rank and a message from another, which travel while the kernels run."""

import torch.distributed as dist
from torch import Tensor

from framework.distributed.mesh import RankGroup

KEYS, GRADIENT = 0, 1  # tags, since one of each may be under way between two ranks


class Transfer:
    """Sends a tensor `hops` ranks onward, and receives one of `rows` rows from as far back. No rows are no message."""

    def __init__(self, outgoing: Tensor, rows: int, group: RankGroup, tag: int, hops: int = 1) -> None:
        self._outgoing = outgoing  # must outlive the send
        self._incoming = outgoing.new_empty(rows, *outgoing.shape[1:])
        after, before = (group.ranks[(group.index + way) % group.size] for way in (hops, -hops))
        halves = (dist.isend, outgoing, after), (dist.irecv, self._incoming, before)
        operations = [dist.P2POp(how, tensor, peer, group.handle, tag) for how, tensor, peer in halves if len(tensor)]
        self._requests = dist.batch_isend_irecv(operations) if operations else []
        group.traffic.sent += outgoing.nbytes

    def wait(self) -> Tensor:
        for request in self._requests:
            request.wait()
        return self._incoming
