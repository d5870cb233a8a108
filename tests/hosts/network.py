"""Hosts as network namespaces on one bridge, which is in a namespace too, so the machine's own network is untouched."""

import json
import os
import subprocess
import sys

WORKERS = ["one", "two", "three"]
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(["client", "scheduler", *WORKERS], 1)}


class Network:
    def __init__(self, folder):
        self.folder = folder
        self._made = []

    def build(self):
        for name in ["switch", *ADDRESSES]:
            subprocess.run(["ip", "netns", "add", self._namespace(name)], check=True)
            self._made.append(name)
            self.run(name, "ip link set lo up")
            (self.folder / name).mkdir()
        self.run("switch", "ip link add bridge up type bridge")
        for name, address in ADDRESSES.items():
            self.run("switch", f"ip link add {name}0 type veth peer name eth0 netns {self._namespace(name)}")
            self.run("switch", f"ip link set {name}0 master bridge up")
            self.run(name, f"ip address add {address}/24 dev eth0")
            self.run(name, "ip link set eth0 up")

    def close(self):
        for name in self._made:
            subprocess.run(["ip", "netns", "delete", self._namespace(name)], check=True)

    def _namespace(self, name):
        return f"dtrain-{os.getpid()}-{name}"

    def _inside(self, name, *command):
        return ["ip", "netns", "exec", self._namespace(name), *map(str, command)]

    def run(self, name, line):
        return subprocess.run(self._inside(name, *line.split()), check=True, capture_output=True, text=True).stdout

    def python(self, name, *arguments):
        """Start Python on a host, in that host's own folder."""
        command, pipe = self._inside(name, sys.executable, *arguments), subprocess.PIPE
        return subprocess.Popen(command, cwd=self.folder / name, stdout=pipe, stderr=pipe, text=True)

    def dtrain(self, name, *arguments, code=0):
        with self.python(name, "-m", "dtrain", *arguments) as process:
            output, errors = process.communicate()
        assert process.returncode == code, output + errors
        return output

    def traffic_bytes(self, name):
        counters = json.loads(self.run(name, "ip -json -statistics link show eth0"))[0]["stats64"]
        return counters["rx"]["bytes"] + counters["tx"]["bytes"]

    def block(self, name, peer, verdict="drop"):
        """Drop, on arrival, what `peer` sends to this host, or give it another of nftables' verdicts."""
        self.run(name, "nft add table ip fault")
        self.run(name, "nft add chain ip fault in { type filter hook input priority 0 ; }")
        self.run(name, f"nft add rule ip fault in ip saddr {ADDRESSES[peer]} {verdict}")

    def mend(self):
        for name in WORKERS:
            self.run(name, "nft flush ruleset")
            self.run("switch", f"ip link set {name}0 up")
