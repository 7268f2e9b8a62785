// Collectives among CPU ranks. A rank reads its neighbours' buffers, and exchanges messages with all the others.
//
// A sum starts from the rank's own part, and adds those of its neighbours and then those of the others, each from the
// rank just behind it backwards. So it does not depend on who arrives first.
#include <algorithm>

#include "base/error.h"
#include "comm/gloo.h"
#include "comm/neighbours.h"
#include "device/tier_check.h"

namespace shardfit {
namespace {

// A piece that is read, and the one it is added to, stay in a core's own cache.
constexpr int64_t kPieceElements = int64_t{32} * 1024;

Bytes bytes_of(const Tensor& tensor) { return {static_cast<int64_t>(tensor.nbytes())}; }

class CpuCollectives : public Collectives {
 public:
  explicit CpuCollectives(const Rendezvous& rendezvous)
      : Collectives(rendezvous.world().rank, rendezvous.world().size),
        neighbours_(
            rank(), rendezvous.world().node, [&](const std::string& text) { return rendezvous.share(text); },
            rendezvous.timeout()) {
    const std::vector<std::string> needs = rendezvous.share(neighbours_.count() == size() - 1 ? "memory" : "gloo");
    if (std::ranges::count(needs, "gloo") > 0) gloo_.emplace(rendezvous);
  }

  void all_gather(const Tensor& whole) override {
    check_operands("all_gather", {&whole});
    offer(whole);
    for (int distance = 1; distance < size(); ++distance) {
      const Tensor theirs = shard(whole, behind(distance));
      if (neighbours_.has(behind(distance))) read(behind(distance), whole, theirs, theirs);
    }
    for (int distance = 1; distance < size(); ++distance) {
      swap(shard(whole, rank()), shard(whole, behind(distance)), distance);
    }
    neighbours_.finish();
  }

  void reduce_scatter(const Tensor& whole, const Tensor& scratch) override {
    check_operands("reduce_scatter", {&whole, &scratch});
    SHARDFIT_ASSERT(whole.scalar_type() == scratch.scalar_type());
    offer(whole);
    const Tensor own = shard(whole, rank());
    for (int64_t start = 0; neighbours_.count() > 0 && start < own.numel(); start += kPieceElements) {
      const Tensor piece = own.narrow(0, start, std::min(kPieceElements, own.numel() - start));
      const Tensor received = scratch.narrow(0, 0, piece.numel());
      for (int distance = 1; distance < size(); ++distance) {
        if (!neighbours_.has(behind(distance))) continue;
        read(behind(distance), whole, piece, received);
        piece.add_(received);
      }
    }
    for (int distance = 1; gloo_ && distance < size(); ++distance) {
      const Tensor received = scratch.narrow(0, 0, own.numel());
      swap(shard(whole, ahead(distance)), received, distance);
      if (!neighbours_.has(behind(distance))) own.add_(received);
    }
    neighbours_.finish();
  }

 private:
  int ahead(int distance) const { return (rank() + distance) % size(); }
  int behind(int distance) const { return ahead(size() - distance); }

  void offer(const Tensor& whole) {
    SHARDFIT_ASSERT(whole.is_contiguous());
    neighbours_.offer(whole.const_data_ptr(), bytes_of(whole));
  }

  // Copies what a neighbour has where this rank has `part` of `whole`.
  void read(int neighbour, const Tensor& whole, const Tensor& part, const Tensor& into) const {
    const Bytes offset{(part.storage_offset() - whole.storage_offset()) * whole.element_size()};
    neighbours_.read(neighbour, offset, into.data_ptr(), bytes_of(part));
  }

  // Sends to the rank `distance` ahead, while receiving from the one as far behind. Neighbours are left out.
  void swap(const Tensor& outgoing, const Tensor& incoming, int distance) {
    const auto message = [this](int other, const Tensor& tensor) {
      return neighbours_.has(other) ? std::nullopt : std::optional(GlooLinks::Message{other, tensor});
    };
    if (gloo_) gloo_->swap(message(ahead(distance), outgoing), message(behind(distance), incoming));
  }

  Neighbours neighbours_;
  std::optional<GlooLinks> gloo_;  // Unless all ranks are neighbours.
};

}  // namespace

std::unique_ptr<Collectives> connect_cpus(const Rendezvous& rendezvous) {
  return std::make_unique<CpuCollectives>(rendezvous);
}

}  // namespace shardfit
