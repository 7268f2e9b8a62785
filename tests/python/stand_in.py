"""Runs programs over the stand-in for CUDA's libraries (tests/cpp/stand_in), and reads what it counted.

As a program: `python tests/python/stand_in.py --cards 2 build/shardfit train job.yaml` prints the calls of a step.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "build/tests/stand_in"
LIBRARY = FOLDER / "libstand_in.so"
PLANTED_WAIT = FOLDER / "libplanted_wait.so"
FAULT_STATUS = 86
# CI insists on the CUDA module, and the stand-in is built wherever that is.
NOT_BUILT = {"condition": not LIBRARY.exists(), "reason": "the stand-in is not built; it needs a CUDA build of torch"}
GROUPS = ("calls", "copies", "bytes", "other")
# These threads compute on the host, and so have to wait for their operands. They queue nothing on the card.
HOST_THREADS = ("host", "cast", "disk")


def environment(folder, cards=1, preload=(), **settings):
    """`settings` are those of stand_in/card.h, such as card_bytes. `folder` must be new or empty."""
    Path(folder).mkdir(exist_ok=True)
    return {
        "LD_PRELOAD": ":".join(map(str, [LIBRARY, *preload])),
        "LD_LIBRARY_PATH": str(FOLDER),
        "SHARDFIT_OP_CHECK": "0",  # No kernel computes anything.
        **{
            f"STAND_IN_{name.upper()}": str(value) for name, value in dict(settings, folder=folder, cards=cards).items()
        },
    }


@dataclass
class Counts:
    """What a rank has asked of its card since it last waited for it, and the wait that ended that."""

    calls: Counter = field(default_factory=Counter)  # Kernels by name, "product", and collectives.
    copies: Counter = field(default_factory=Counter)
    bytes: Counter = field(default_factory=Counter)  # Of the copies and collectives.
    other: Counter = field(default_factory=Counter)
    wait: str = ""

    def add(self, counts):
        for group in GROUPS:
            getattr(self, group).update(counts.get(group, {}))


class Card:
    def __init__(self, lines):
        self.index = lines[0]["card"]
        self.peak = lines[-1]["peak"]
        self.total = Counts()
        self.stretches = [Counts()]
        for line in lines:
            self.total.add(line)
            self.stretches[-1].add(line)
            if line["wait"] and not line["thread"].startswith(HOST_THREADS):
                self.stretches[-1].wait = f"{line['wait']} in {line['thread']}"
                self.stretches.append(Counts())

    def steps(self):
        """The stretches from the first matrix product to the last. With no other wait, each is one step."""
        busy = [index for index, stretch in enumerate(self.stretches) if stretch.calls["product"]]
        return self.stretches[busy[0] : busy[-1] + 1] if busy else []


def cards(folder):
    """One for each process that used a card, in the cards' order."""
    texts = (file.read_text() for file in Path(folder).glob("*.jsonl"))
    ledgers = ([json.loads(line) for line in text.split("\n")[:-1]] for text in texts)  # A line may be under way.
    return sorted(map(Card, filter(None, ledgers)), key=lambda card: card.index)


def describe(card):
    steps = card.steps()
    print(f"card {card.index}: a peak of {card.peak / 2**30:.2f} GiB; waits from the first product to the last:")
    for wait, count in Counter(step.wait for step in steps).items():
        print(f"{count:16,}  {wait}")
    for group in GROUPS if steps else ():
        counts = getattr(steps[-1], group)
        print(f"{group} before the last of those waits" + (f": {counts.total():,}" if group != "other" else ""))
        for name, count in counts.most_common():
            readable = subprocess.check_output(["c++filt", name], text=True) if name.startswith("_Z") else name
            print(f"{count:16,}  {readable.strip().removeprefix('void ').replace('at::native::', '')[:160]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        status = subprocess.call(options.command, env={**os.environ, **environment(folder, options.cards)})
        for card in cards(folder)[:1]:
            describe(card)
    return status


if __name__ == "__main__":
    sys.exit(main())
