"""Keeping a few requests under way at a time, so that workers are busy but no queue of rows builds up."""

from collections import deque
from collections.abc import Awaitable
from typing import Generic, TypeVar

T = TypeVar("T")


class Pipeline(Generic[T]):
    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._under_way: deque[Awaitable[T]] = deque()

    async def add(self, started: Awaitable[T]) -> list[T]:
        """Take a request that has been sent. If too many are now under way, wait for the oldest and return it."""
        self._under_way.append(started)
        return [await self._under_way.popleft()] if len(self._under_way) > self._depth else []

    async def finish(self) -> list[T]:
        """Wait for the rest, and return their results in order."""
        return [await self._under_way.popleft() for _ in range(len(self._under_way))]
