"""Messages, requests and replies over one connection. Both ends use this class.

Large messages travel in pieces that the other end acknowledges, and only two pieces are under way at a time. A
piece is sized to take about a second at most. So an urgent message never waits long behind rows, and on a slow
link each end keeps hearing from the other.
"""

from __future__ import annotations

import asyncio
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from distributed.comm import Comm
from distributed.protocol import to_serialize

from dtrain.core.wire import Blob
from dtrain.net import line
from dtrain.net.messages import Reply, Request
from dtrain.system.activity import Clock

T = TypeVar("T")
P = ParamSpec("P")

_SMALLEST_PIECE_BYTES, _FIRST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 1 << 15, 1 << 17, 1 << 23
_QUICK_SECONDS, _SLOW_SECONDS = 0.4, 2.0  # until a piece is acknowledged


class Channel:
    def __init__(self, comm: Comm, clock: Clock) -> None:
        self.heard_at = clock.now()
        self.pieces_moved = 0  # either way; urgent messages don't count
        self.closed = asyncio.Event()
        self._comm, self._clock = comm, clock
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count()
        self._has_news = asyncio.Event()
        self._urgent: list[object] = []
        self._outgoing: deque[list[Blob]] = deque()  # whole messages, each as its frames
        self._unsent: deque[Blob] = deque()  # the rest of the message that is being sent
        self._piece_bytes = _FIRST_PIECE_BYTES
        self._unacknowledged: deque[tuple[int, float]] = deque()  # each piece's size, and when it was sent
        self._acknowledgements_due = 0
        self._frame_sizes: list[int] = []  # of the message that is arriving
        self._arrived: deque[Blob] = deque()
        self._missing_bytes = 0

    def post(self, message: object) -> None:
        """Send a message after those that were posted before it."""
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        frames = [memoryview(head), *(buffer.raw() for buffer in buffers)]
        self._outgoing.append([np.frombuffer(frame, np.uint8) for frame in frames])
        self._has_news.set()

    def post_urgent(self, message: object) -> None:
        """Send a small message ahead of all others. None only tells the other end that this one is alive."""
        self._urgent.append(message)
        self._has_news.set()

    def request(
        self, function: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /, *args: P.args, **_: P.kwargs
    ) -> asyncio.Future[T]:
        """Have the worker await `function(session, *args)`. If that fails, there is a `Failure` and no reply."""
        request = Request(next(self._ids), function, args)
        self._replies[request.id] = reply = asyncio.get_running_loop().create_future()
        self.post(request)
        return reply

    async def answer(self, reply: asyncio.Future[T]) -> T:
        """Wait for a reply, and raise `ConnectionError` if the channel closes first."""
        closing: asyncio.Future[Any] = asyncio.create_task(self.closed.wait())
        try:
            await asyncio.wait([reply, closing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            closing.cancel()
        if not reply.done():
            raise ConnectionError("its connection closed")
        return reply.result()

    async def run(self, hear: Callable[[Any], None]) -> None:
        """Exchange messages until the connection closes. `hear` gets each one but replies, and None after each read."""
        writer = asyncio.create_task(self._write())
        try:
            with suppress(OSError):
                while True:
                    for message in [*self._receive(*await self._comm.read()), None]:
                        if not isinstance(message, Reply):
                            hear(message)
                        elif not (reply := self._replies.pop(message.id)).cancelled():
                            reply.set_result(message.value)
        finally:
            writer.cancel()
            self._outgoing.clear()
            self.close()

    def close(self) -> None:
        self.closed.set()
        line.hang_up(self._comm)

    async def _write(self) -> None:
        with suppress(OSError):  # the reader meets it too
            while await self._has_news.wait():
                sizes, parts = self._next_piece()
                urgent, self._urgent = self._urgent, []
                due, self._acknowledgements_due = self._acknowledgements_due, 0
                if parts or urgent or due:
                    message = [pickle.dumps(urgent), due, sizes, [to_serialize(part) for part in parts]]
                    await self._comm.write(message, on_error="raise")
                else:
                    self._has_news.clear()

    def _next_piece(self) -> tuple[list[int], list[Blob]]:
        """Take what may be sent now: the sizes of a message's frames if it begins here, and parts of those frames."""
        sizes: list[int] = []
        parts: list[Blob] = []
        if sum(size for size, _ in self._unacknowledged) > self._piece_bytes:
            return sizes, parts
        if self._outgoing and not self._unsent:
            sizes = [len(frame) for frame in self._outgoing[0]]
            self._unsent += filter(len, self._outgoing.popleft())
        room = self._piece_bytes
        while self._unsent and room:
            parts.append((frame := self._unsent.popleft())[:room])
            if len(frame) > room:
                self._unsent.appendleft(frame[room:])
            room -= len(parts[-1])
        if (size := self._piece_bytes - room) >= _SMALLEST_PIECE_BYTES:
            self._unacknowledged.append((size, self._clock.now()))
        return sizes, parts

    def _receive(self, urgent: bytes, acknowledged: int, sizes: list[int], parts: list[Blob]) -> list[object]:
        """Take in what one `_write` sent, and return the messages that are now whole."""
        self.heard_at = self._clock.now()
        self.pieces_moved += acknowledged + bool(parts)
        for _ in range(acknowledged):
            self._resize_pieces(*self._unacknowledged.popleft())
        size = sum(map(len, parts))
        self._acknowledgements_due += size >= _SMALLEST_PIECE_BYTES
        if acknowledged or self._acknowledgements_due:
            self._has_news.set()
        self._frame_sizes += sizes
        self._arrived += parts
        self._missing_bytes += sum(sizes) - size
        messages: list[object] = pickle.loads(urgent)
        if self._frame_sizes and not self._missing_bytes:
            head, *buffers = (self._take_frame(frame_size).data for frame_size in self._frame_sizes)
            self._frame_sizes = []
            messages.append(pickle.loads(head, buffers=buffers))
        return messages

    def _take_frame(self, size: int) -> Blob:
        parts = []
        while size:
            parts.append(self._arrived.popleft())
            size -= len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def _resize_pieces(self, size: int, sent_at: float) -> None:
        seconds = self._clock.now() - sent_at
        if seconds < _QUICK_SECONDS:
            growth = 8 if seconds < _QUICK_SECONDS / 8 else 2
            self._piece_bytes = min(max(self._piece_bytes, growth * size), _LARGEST_PIECE_BYTES)
        elif seconds > _SLOW_SECONDS:
            self._piece_bytes = max(self._piece_bytes // 2, _SMALLEST_PIECE_BYTES)
