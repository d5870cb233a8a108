"""A port on loopback that leads to a worker for every process but this one, as if a firewall kept this one out."""

import socket
import threading
from contextlib import suppress

import psutil


class Gate:
    def __init__(self):
        self.is_open = False  # to this process too
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.worker_port = free.getsockname()[1]
        self._front = socket.create_server(("127.0.0.1", 0))
        self.port = self._front.getsockname()[1]
        self.turned_away = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._front.shutdown(socket.SHUT_RDWR)
        self._front.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._front.accept(), daemon=True).start()

    def _serve(self, near, peer):
        with near, suppress(OSError):
            if not self.is_open and peer in {tuple(each.laddr) for each in psutil.Process().net_connections("tcp4")}:
                self.turned_away += 1
                while near.recv(1 << 16):
                    pass
                return
            with socket.create_connection(("127.0.0.1", self.worker_port)) as far:
                (back := threading.Thread(target=_pump, args=(far, near), daemon=True)).start()
                _pump(near, far)
                back.join()


def _pump(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
