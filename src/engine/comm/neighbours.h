// The ranks of this host whose memory this one can read, so that a collective copies each byte once.
//
// Bytes go straight from one rank's buffer into another's (process_vm_readv). The ranks share only a page each, on
// which they announce a buffer and sleep, and which has no name in any file system.
//
// Invariant: all neighbours go through the same rounds of offer(), read() and finish(), each on one thread.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/units.h"
#include "base/world.h"

namespace shardfit {

class Neighbours {
 public:
  // A collective, through `share`. Two ranks become neighbours if they name the same `node`, and each finds that the
  // system lets it read the other. None does under SHARDFIT_SHARED_MEMORY=0.
  Neighbours(int rank, int node, const ShareText& share, std::chrono::seconds timeout);
  ~Neighbours();

  int count() const { return count_; }
  bool has(int rank) const { return peers_[rank] != nullptr; }

  // Opens a file that a neighbour holds open. Empty if the system refuses.
  std::optional<File> open_file(int rank, int descriptor) const;

  // Starts a round. What the others read of `buffer` must stay as it is until finish() returns.
  void offer(const void* buffer, Bytes size);

  // Copies from the buffer that a neighbour offers in this round, once it does. Throws LostTouch.
  void read(int rank, Bytes offset, void* into, Bytes size) const;

  // Waits until all neighbours have done reading. Throws LostTouch.
  void finish() const;

 private:
  struct Page;
  struct Peer;

  void await(const std::atomic<std::uint32_t>& word, std::uint32_t value) const;

  std::chrono::seconds timeout_;
  std::unique_ptr<Peer> own_;
  std::vector<std::unique_ptr<Peer>> peers_;  // By rank. Null for this one, and for those that are not neighbours.
  int count_ = 0;
  std::uint32_t round_ = 0;  // Wraps around.
};

}  // namespace shardfit
