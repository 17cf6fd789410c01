"""Runs a command beside a test host, inside the network namespace that the test has just made.

The host has an address that is not loopback. What reached it is printed after the command's output.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

HOST, PORT = "192.0.2.1", 8000
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1

assert not Path("/proc/net/route").read_text().splitlines()[1:], "this is not a private network"
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    fcntl.ioctl(
        control, SIOCSIFADDR, struct.pack("16sHH4s16x", b"lo:1", socket.AF_INET, 0, socket.inet_aton(HOST))
    )
# As in a container. The limit is this user namespace's own.
Path("/proc/sys/user/max_user_namespaces").write_text("0")

server = socket.create_server(("", PORT))
mailbox = socket.socket(type=socket.SOCK_DGRAM)
mailbox.bind((HOST, PORT))
subprocess.run(sys.argv[1:], check=True)

received = []
for source, take in [(server, lambda: server.accept()[0].recv(100)), (mailbox, lambda: mailbox.recv(100))]:
    source.setblocking(False)
    try:
        while True:
            received.append(take().decode().strip())
    except BlockingIOError:
        pass
print(json.dumps(sorted(received)))
