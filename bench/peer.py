"""Runs a job with a peer on the CPU, under the peer's own Python: `peer.py JOB.yaml KEY=VALUE...` with LLaMA-Factory,
or `peer.py --FLAG VALUE...` with ms-swift."""

import importlib
import os
import sys


def main() -> None:
    if "WORLD_SIZE" in os.environ:  # On a CPU neither peer starts DeepSpeed's process group, and it needs one.
        importlib.import_module("deepspeed").init_distributed(dist_backend="gloo")
    if sys.argv[1].startswith("--"):
        importlib.import_module("swift").sft_main()
    else:
        importlib.import_module("llamafactory.train.tuner").run_exp()


if __name__ == "__main__":
    main()
