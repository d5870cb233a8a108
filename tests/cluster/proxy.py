"""Forwards a free port on loopback, which it prints, to the one given."""

import asyncio
import sys


async def pump(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()


async def forward(reader, writer):
    their_reader, their_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    await asyncio.gather(pump(reader, their_writer), pump(their_reader, writer), return_exceptions=True)


async def main():
    server = await asyncio.start_server(forward, "127.0.0.1")
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
