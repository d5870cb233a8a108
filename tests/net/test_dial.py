import asyncio
import socket
from contextlib import suppress

import pytest
from fakes import in_loop

from dtrain.net import dial


@pytest.mark.parametrize("turns", range(1, 8))
@in_loop
async def test_dial_that_is_cancelled_leaves_no_connection(turns, monkeypatch):
    monkeypatch.setattr(dial, "_ABANDON_SECONDS", 0.1, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        dialling = asyncio.create_task(dial.dial(f"tcp://127.0.0.1:{server.getsockname()[1]}", {}, 60))
        server.setblocking(False)
        for _ in range(turns):
            await asyncio.sleep(0)
        dialling.cancel()
        await asyncio.sleep(0.3)
        with suppress(BlockingIOError), server.accept()[0] as line:  # unless it never connected
            line.setblocking(False)
            async with asyncio.timeout(5):
                while await asyncio.get_running_loop().sock_recv(line, 4096):
                    pass
