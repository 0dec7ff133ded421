"""`kvstream serve` with these flags, under `ulimit -d`. It prints the limit first.

The limit is what the libraries take, which differs between builds of torch, and some room more.
"""

import resource
import sys

import kvstream_torch._cli.models
import kvstream_torch._run.opening
import kvstream_torch._server.app  # noqa: F401
from kvstream_torch._base.ram import process_bytes
from kvstream_torch._cli import main

ROOM = 800 * 2**20

if __name__ == "__main__":
    limit = process_bytes("VmData") + ROOM
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    print(limit, flush=True)
    sys.exit(main(["serve", *sys.argv[1:]]))
