"""A private communicator on which a rank that has exited raises an error instead of a deadlock."""

import atexit
import functools
import hashlib
import pickle
from typing import Any, NoReturn

from mpi4py import MPI

from fastopt.mpi._compiled import EXITED, Exchange, SharedSlots, compute_max_payload_bytes


class Channel:
    """Shared by all `DataParallel` instances of a communicator, to detect calls out of order."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = MPI.Intracomm(comm).Dup()
        self.rank, self.size = comm.rank, comm.size
        self.instance_count = 0
        distances = [2**k for k in range((self.size - 1).bit_length())]
        self.peers = [  # the target and the source of each round of an `Exchange`
            ((self.rank + distance) % self.size, (self.rank - distance) % self.size)
            for distance in distances
        ]
        self.exited_sources: set[int] = set()
        self.has_exited_peer = False
        is_shared = self.size > 1 and _is_on_one_host(self.comm)
        self.max_payload_bytes = compute_max_payload_bytes(self.size, is_shared)
        self.shared_slots = SharedSlots(self.comm, self.max_payload_bytes) if is_shared else None
        self._exchange = Exchange(self, 0)

    def is_equal_on_all_ranks(self, local: Any) -> bool:
        """Compare digests of `local`, which avoids sending the object."""
        digest = hashlib.blake2b(pickle.dumps(local), digest_size=8).digest()
        return self._exchange.compare_digest(int.from_bytes(digest))

    def raise_peer_exited(self, exchange: Exchange) -> NoReturn:
        if not self.has_exited_peer:
            self.has_exited_peer = True
            self._exchange = exchange  # keeps the buffer of its abandoned sends alive
        raise RuntimeError(
            f"another rank's program has ended while rank {self.rank} is waiting for it; every "
            "rank must call step() equally often, so give each the same number of batches, "
            "or pass None as the gradients on a rank with no batches left"
        )

    def allgather(self, local: Any) -> list[Any]:
        """As `comm.allgather`, but faster when `local` is equal on all ranks."""
        return (
            [local] * self.size if self.is_equal_on_all_ranks(local) else self.comm.allgather(local)
        )

    def send_shutdown(self) -> None:
        """This must not block, or it could prevent `python -m mpi4py` from aborting the job."""
        nothing = None, 0, MPI.BYTE
        for target, source in self.peers:
            self.comm.Isend(nothing, target, EXITED).Free()
            if source not in self.exited_sources:  # MPI requires a matching receive
                self.comm.Irecv(nothing, source, EXITED).Free()


def _is_on_one_host(comm: MPI.Intracomm) -> bool:
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    host_size = host.size
    host.Free()
    return host_size == comm.size


_open_channels: list[Channel] = []


def get_channel(comm: MPI.Intracomm) -> Channel:
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"comm must be a communicator, such as MPI.COMM_WORLD, not {comm!r}")
    if comm == MPI.COMM_NULL:
        raise ValueError(
            "comm is COMM_NULL, because it was freed or excludes this rank; create the "
            "DataParallel only on the ranks of a valid communicator"
        )
    if comm.Is_inter():
        raise ValueError("comm is an intercommunicator; pass comm.Merge() to train on both groups")
    channel: Channel | None = comm.Get_attr(_get_keyval())  # type: ignore[assignment]
    if channel is None:
        channel = Channel(comm)
        comm.Set_attr(_get_keyval(), channel)
        _open_channels.append(channel)
    return channel


@functools.cache
def _get_keyval() -> int:
    """Return the attribute key of channels. It is created lazily, as MPI must be initialized."""
    atexit.register(_shut_down_channels)
    # A program may also call MPI.Finalize, which begins by deleting COMM_SELF's attributes.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_shut_down_channels), None)
    return MPI.Comm.Create_keyval(delete_fn=_free_channel)


def _shut_down_channels(*_: object) -> None:
    while _open_channels:
        _open_channels.pop().send_shutdown()


def _free_channel(comm: MPI.Comm, key: int, channel: Channel) -> None:
    if channel in _open_channels:
        _open_channels.remove(channel)
        if channel.shared_slots and not channel.has_exited_peer:  # or Free would wait for it
            channel.shared_slots.window.Free()
        channel.comm.Free()
