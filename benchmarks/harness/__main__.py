"""The far end of `call_in_process`."""

import sys

from benchmarks.harness.process import serve

if __name__ == "__main__":
    serve(*sys.argv[1:])
