"""All that differs by platform: cgroups, scratch disks, child processes, sockets, GPUs and atomic files."""
