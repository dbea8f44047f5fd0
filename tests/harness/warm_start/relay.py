"""The client of the fork server, which represents the forked process to the caller.

It passes its standard streams to that process, and exits with that process's exit code. If the
relay is killed, the forked process is killed too.
"""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)]).encode() + b"\n")
    exit_code = connection.recv(1)
sys.exit(exit_code[0] if exit_code else "The forked process terminated without an exit code.")
