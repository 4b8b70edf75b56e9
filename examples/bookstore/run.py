"""Starts the bookstore on a throwaway primary and standby."""

import os
import sys

import uvicorn

from ridethrough.lab import Cluster

if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8000
    with Cluster() as cluster:
        os.environ["DATABASE_URL"] = cluster.url
        print(f"Send this twice:\n  curl -i 127.0.0.1:{port}/orders -H 'Idempotency-Key: 1' \\")
        print("""    -H 'Customer: ada' -H 'Content-Type: application/json' -d '{"book": 1}'""", flush=True)
        uvicorn.run("app:app", host="127.0.0.1", port=port)
