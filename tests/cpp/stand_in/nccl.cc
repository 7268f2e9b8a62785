// libnccl. No data moves, and no rank waits for another once they have met.
//
// Any two ranks must make the same calls in the same order, over all the communicators that hold them both; otherwise
// a card would hang, or mix up buffers. Each pair keeps a file of its calls. The rank that is ahead appends to it, and
// the other compares.
#include <fcntl.h>
#include <nccl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "stand_in/card.h"
#include "stand_in/ledger.h"
#include "stand_in/queues.h"

struct ncclComm {
  std::string name;
  int rank;
  std::vector<pid_t> members;
};

namespace stand_in {
namespace {

constexpr std::chrono::seconds kMeetingTime{120};

using Call = std::array<char, 128>;  // Text, padded with nulls.

struct Pair {
  int file = -1;
  off_t compared = 0;
};

struct Pairs {
  std::mutex mutex;
  std::map<pid_t, Pair> by_peer;
};

int open_shared(const std::string& name) {
  const int file = open((settings().folder / name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) fail("cannot open " + name + " in STAND_IN_FOLDER");
  return file;
}

template <class Value>
void write_at(int file, const Value& value, off_t offset) {
  if (pwrite(file, &value, sizeof(value), offset) != sizeof(value)) fail("cannot write to STAND_IN_FOLDER");
}

// Returns the processes of all ranks, once all have come.
std::vector<pid_t> meet(const std::string& name, int ranks, int rank) {
  const int file = open_shared("communicator-" + name);
  write_at(file, getpid(), static_cast<off_t>(rank * sizeof(pid_t)));
  std::vector<pid_t> members(ranks);
  const auto deadline = std::chrono::steady_clock::now() + kMeetingTime;
  while (pread(file, members.data(), ranks * sizeof(pid_t), 0) < 0 || std::ranges::count(members, 0) > 0) {
    if (std::chrono::steady_clock::now() > deadline) fail("not all ranks have joined a communicator");
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  close(file);
  return members;
}

void agree_on(const ncclComm& communicator, const std::string& what) {
  Call own{};
  (what + " in communicator " + communicator.name).copy(own.data(), own.size() - 1);
  auto& pairs = lasting<Pairs>();
  const std::lock_guard lock(pairs.mutex);
  const pid_t self = getpid();
  for (const pid_t peer : communicator.members) {
    if (peer == self) continue;
    Pair& pair = pairs.by_peer[peer];
    if (pair.file < 0) {
      pair.file =
          open_shared("pair-" + std::to_string(std::min(self, peer)) + '-' + std::to_string(std::max(self, peer)));
    }
    Call other = own;
    flock(pair.file, LOCK_EX);
    if (pread(pair.file, other.data(), other.size(), pair.compared) == 0) write_at(pair.file, own, pair.compared);
    flock(pair.file, LOCK_UN);
    pair.compared += sizeof(Call);
    if (other != own) fail(std::string("the ranks' collectives differ: ") + own.data() + " meets " + other.data());
  }
}

std::size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat64:
    case ncclInt64:
    case ncclUint64:
      return 8;
    case ncclFloat32:
    case ncclInt32:
    case ncclUint32:
      return 4;
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    default:
      return 1;
  }
}

// `whole` has `parts` times the elements of `part`. The two lie apart, or `part` is the caller's own shard.
ncclResult_t collective(const std::string& name, const void* whole, const void* part, std::size_t parts,
                        std::size_t elements, ncclDataType_t type, ncclComm_t communicator, cudaStream_t stream) {
  const std::size_t size = elements * size_of(type);
  require_on_device(whole, parts * size, name);
  require_on_device(part, size, name);
  const auto* all = static_cast<const char*>(whole);
  const auto* own = static_cast<const char*>(part);
  if (own < all + parts * size && all < own + size && own != all + communicator->rank % parts * size) {
    fail(name + " is given buffers that overlap, and is not in place");
  }
  agree_on(*communicator, name + " of " + std::to_string(elements) + " elements of type " + std::to_string(type));
  const std::string counted = name + " among " + std::to_string(communicator->members.size());
  enqueue(stream, "calls", counted);
  count("bytes", counted, static_cast<int64_t>(parts * size));
  if (stream == nullptr || stream->priority >= 0) count("other", "collectives without priority");
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  *id = {};
  (std::to_string(getpid()) + '.' + std::to_string(made++)).copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  use_card(thread_card);
  if (!take_bytes(settings().communicator_bytes)) return ncclUnhandledCudaError;
  count("other", "communicators");
  *communicator = new ncclComm{id.internal, rank, meet(id.internal, ranks, rank)};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(communicator, ranks, id, rank);
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* ranks) {
  *ranks = static_cast<int>(communicator->members.size());
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  take_bytes(-settings().communicator_bytes);
  delete communicator;
  return ncclSuccess;
}

// Its end is compared too, which shows a rank that has made fewer calls.
ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  agree_on(*communicator, "the end");
  return ncclCommAbort(communicator);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t elements, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return collective("all-gather", to, from, communicator->members.size(), elements, type, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t elements, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t communicator, cudaStream_t stream) {
  return collective("reduce-scatter", from, to, communicator->members.size(), elements, type, communicator, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t elements, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t communicator, cudaStream_t stream) {
  return collective("all-reduce", to, from, 1, elements, type, communicator, stream);
}

ncclResult_t ncclBcast(void* buffer, std::size_t elements, ncclDataType_t type, int /*root*/, ncclComm_t communicator,
                       cudaStream_t stream) {
  return collective("broadcast", buffer, buffer, 1, elements, type, communicator, stream);
}

}  // extern "C"

}  // namespace stand_in
