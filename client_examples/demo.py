"""`make demo`: start a server on free ports, run mixed_batch.py against it, and stop.

usage: demo.py [FLAGS OF bulkhead serve]
"""

import socket
import subprocess
import sys

import mixed_batch

listeners = {
    flag: socket.create_server(("127.0.0.1", 0)) for flag in ("port", "http-port", "grpc-port", "metrics-port")
}
ports = {flag: listener.getsockname()[1] for flag, listener in listeners.items()}
for listener in listeners.values():
    listener.close()

flags = [f"--{flag}={port}" for flag, port in ports.items()]
command = [sys.executable, "-m", "bulkhead", "serve", "--trust-request-chat-template", *flags, *sys.argv[1:]]
print("Starting Triton. The first run downloads the model.", flush=True)
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        if not any("ready" in line.lower() for line in server.stdout):
            sys.exit("The server did not start.")
        print("\nFour requests on one gRPC stream, in the order that their answers arrive:\n")
        mixed_batch.main(f"127.0.0.1:{ports['grpc-port']}")
    finally:
        server.terminate()
        server.communicate()
