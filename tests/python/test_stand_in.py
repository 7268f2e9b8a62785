"""The stand-in's own rules: each passes what is right, and fires on what is wrong."""

import os
import subprocess
import sys

import pytest

import stand_in

pytestmark = pytest.mark.skipif(**stand_in.NOT_BUILT)

CALLER = """
import mmap, os, sys
from ctypes import *
cuda = CDLL(None)
MIB, TO_DEVICE, TO_HOST, FLOAT = 2**20, 1, 2, 7
def new(function, *arguments):
    made = c_void_p()
    assert function(byref(made), *arguments) == 0
    return made
def device(size): return new(cuda.cudaMalloc, c_size_t(size)).value
def stream(priority=0): return new(cuda.cudaStreamCreateWithPriority, 1, priority)
def event(on):
    made = new(cuda.cudaEventCreateWithFlags, 0)
    cuda.cudaEventRecord(made, on)
    return made
pages = mmap.mmap(-1, 4 * MIB)
host = addressof(c_char.from_buffer(pages))
def pin(first, size): return cuda.cudaHostRegister(c_void_p(first), c_size_t(size), 0)
def copy(to, source, size, kind=TO_DEVICE, on=None):
    assert cuda.cudaMemcpyAsync(c_void_p(to), c_void_p(source), c_size_t(size), kind, on) == 0
class Id(Structure): _fields_ = [("name", c_char * 128)]
def join(name, rank, ranks=2): return new(cuda.ncclCommInitRank, ranks, Id(name), rank)
whole = device(MIB)
def gather(group, count):
    cuda.ncclAllGather(c_void_p(device(MIB)), c_void_p(whole), c_size_t(count), FLOAT, group, None)
def scatter(group, count):
    cuda.ncclReduceScatter(c_void_p(whole), c_void_p(device(MIB)), c_size_t(count), FLOAT, 0, group, None)
rank = int(sys.argv[1])
"""


def run(folder, code, ranks=1, **settings):
    """Returns what the ranks said of the rules that they broke."""
    environment = {**os.environ, **stand_in.environment(folder, **settings)}
    command = [sys.executable, "-I", "-S", "-c", CALLER + code]
    processes = [
        subprocess.Popen([*command, str(rank)], env=environment, stderr=subprocess.PIPE, text=True)
        for rank in range(ranks)
    ]
    errors = [process.communicate(timeout=120)[1] for process in processes]
    for process, error in zip(processes, errors, strict=True):
        assert process.returncode == (stand_in.FAULT_STATUS if error.startswith("stand-in: ") else 0), error
    return "".join(errors)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("pin(host, MIB); copy(whole, host, MIB); copy(host, whole, MIB, TO_HOST); event(None)", ""),
        ("pin(host, 2 * MIB); copy(whole + 1, host, MIB)", "crosses the border of an allocation"),
        ("pin(host, MIB); pin(host + MIB, MIB); copy(whole, host + 1, MIB)", "crosses the border of a registration"),
        ("pin(host + MIB, MIB); copy(whole, host + 1, MIB)", "crosses the border of a registration"),
        ("copy(whole, host, MIB); cuda.cudaStreamSynchronize(None); event(None)", ""),
        ("copy(whole, host, MIB); event(None)", "an asynchronous copy uses unpinned memory"),
        ("copy(host, whole, 8, TO_HOST); copy(host, whole, 8, TO_HOST)", "an asynchronous copy uses unpinned memory"),
        ("pin(host, MIB); copy(host, whole, MIB)", "does not go the way that it says"),
        ("cuda.cudaStreamWaitEvent(stream(), new(cuda.cudaEventCreateWithFlags, 0), 0)", "never recorded"),
        ("cuda.cudaSetDevice(1)", "the process of card 0 makes a context on card 1"),
        ("gather(join(b'a', 0, 1), MIB // 4 + 1)", "crosses the border of an allocation"),
    ],
)
def test_copies_events_and_contexts(tmp_path, code, fault):
    said = run(tmp_path, code, cards=2)
    assert fault in said if fault else said == ""


def test_the_card_gives_no_more_than_it_has(tmp_path):
    code = """
last = device(88 * MIB)
assert cuda.cudaMalloc(byref(c_void_p()), c_size_t(1)) == 2 == cuda.cudaGetLastError()
cuda.cudaFree(c_void_p(last))
device(1)
assert pin(host, 2 * MIB) != 0 and pin(host, MIB) == 0 and pin(host + 4096, MIB) != 0
"""
    assert run(tmp_path, code, card_bytes=100 * 2**20, context_bytes=10 * 2**20, registration_bytes=2 * 2**20) == ""
    (card,) = stand_in.cards(tmp_path)
    assert (card.peak, card.total.other["refused allocations"]) == (100 * 2**20, 1)


@pytest.mark.parametrize(
    ("code", "differ"),
    [
        ("gather(a, 8); scatter(b, 4); gather(a, 2)", False),
        ("gather(a, 8 + rank)", True),
        ("[call(a, 8) for call in (gather, scatter)[:: 1 - 2 * rank]]", True),
        ("[gather(group, 8) for group in (a, b)[:: 1 - 2 * rank]]", True),
        ("[gather(a, 8) for _ in range(1 + rank)]; cuda.ncclCommDestroy(a)", True),
    ],
    ids=["alike", "size", "order", "order of communicators", "number"],
)
def test_ranks_must_make_the_same_collectives(tmp_path, code, differ):
    said = run(tmp_path, "a, b = join(b'a', rank), join(b'b', rank)\n" + code, ranks=2)
    assert ("the ranks' collectives differ" in said) == differ


def test_ranks_of_different_groups_may_differ(tmp_path):
    code = """
everyone, own = join(b'all', rank, 4), join(b'%d' % (rank // 2), rank % 2)
gather(own, 1 + rank // 2)
gather(everyone, 8)
"""
    assert run(tmp_path, code, ranks=4) == ""


def test_only_a_wait_for_unfinished_work_counts(tmp_path):
    code = """
pin(host, MIB)
first, second = stream(), stream()
copy(whole, host, 100, on=first)
early = event(first)
cuda.cudaStreamWaitEvent(second, early, 0)
copy(host, whole, 30, TO_HOST, second)
copy(whole, host, 5, on=first)
for each in event(second), early, event(None), event(second), event(first):
    cuda.cudaEventSynchronize(each)
"""
    assert run(tmp_path, code) == ""
    (card,) = stand_in.cards(tmp_path)
    assert [stretch.wait for stretch in card.stretches] == ["cudaEventSynchronize in main"] * 2 + [""]
    assert card.total.bytes == {"to device": 105, "to host": 30}
    assert card.total.copies == {"to device": 2, "to host": 1}
