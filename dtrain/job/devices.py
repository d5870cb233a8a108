"""Choosing the workers for a call that is to run on GPUs."""

from collections.abc import Sequence

from dtrain.errors import ClusterUnavailable, listing
from dtrain.job.call import Call
from dtrain.job.link import Link
from dtrain.system import gpu


def able(call: Call, links: Sequence[Link], on_gpu: bool) -> list[Link]:
    """One worker for each GPU, since NCCL refuses two ranks on one."""
    if not on_gpu:
        return list(links)
    owners: dict[str, Link] = {}
    for link in links:
        if link.info.gpu is not None:
            owners.setdefault(link.info.gpu.uuid, link)
    if not owners:
        names = listing(link.name for link in links)
        raise ClusterUnavailable(f'The device is "cuda", but none of the workers {names} sees a GPU.\n{gpu.INSTALL}')
    for link in links:
        if link not in owners.values():
            call.leave_out(link, "it has no GPU of its own")
    return list(owners.values())


def join_able(call: Call) -> list[Link]:
    """Connect to every worker that can take work on the cluster's device."""
    return able(call, call.join_all(), call.cluster.on_gpu)
