// Collectives among CPU ranks. A rank reads its neighbours' buffers, and exchanges messages with all the others.
//
// A sum starts from the rank's own part, and adds those of its neighbours and then those of the others, each from the
// rank just behind it backwards. So it does not depend on who arrives first.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "comm/gloo.h"
#include "comm/neighbours.h"
#include "device/shared_pages.h"
#include "device/tier_check.h"

namespace shardfit {
namespace {

// A piece that is read, and the one it is added to, stay in a core's own cache.
constexpr int64_t kPieceElements = int64_t{32} * 1024;
// The page tables of this many ranks take 1.6% of what they share, and those of 64 would take an eighth.
constexpr int kMostRanksOnSmallPages = 8;

Bytes bytes_of(const Tensor& tensor) { return {static_cast<int64_t>(tensor.nbytes())}; }

// Shares a text among all ranks of the job, and gives "none" for those outside the team.
ShareText within(const Team& team, const Rendezvous& rendezvous) {
  return [team, &rendezvous](const std::string& text) {
    std::vector<std::string> all = rendezvous.share(text);
    std::vector<std::string> texts(all.size(), "none");
    for (int place = 0; place < team.size; ++place) texts[team.member(place)] = std::move(all[team.member(place)]);
    return texts;
  };
}

// Its own ranks are places in the team. Neighbours and GlooLinks count the ranks of the whole job.
class CpuCollectives : public Collectives {
 public:
  // `gloo` is the whole job's. It is null if those have yet to be made, or if no two ranks need it.
  CpuCollectives(const Rendezvous& rendezvous, const Team& team, std::shared_ptr<GlooLinks> gloo)
      : Collectives(team.place_of(rendezvous.world().rank), team.size),
        rendezvous_(rendezvous),
        team_(team),
        neighbours_(rendezvous.world().rank, rendezvous.world().node, within(team, rendezvous), rendezvous.timeout()),
        all_are_neighbours_(holds_everywhere(neighbours_.count() == size() - 1)) {
    if (!all_are_neighbours_) gloo_ = gloo ? std::move(gloo) : std::make_shared<GlooLinks>(rendezvous);
  }

  void all_gather(const Tensor& whole) override {
    check_operands("all_gather", {&whole});
    offer(whole);
    for (int distance = 1; !is_shared(whole) && distance < size(); ++distance) {
      const Tensor theirs = shard(whole, behind(distance));
      if (is_neighbour(behind(distance))) read(behind(distance), whole, theirs, theirs);
    }
    for (int distance = 1; gloo_ && distance < size(); ++distance) {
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
        if (!is_neighbour(behind(distance))) continue;
        read(behind(distance), whole, piece, received);
        piece.add_(received);
      }
    }
    for (int distance = 1; gloo_ && distance < size(); ++distance) {
      const Tensor received = scratch.narrow(0, 0, own.numel());
      swap(shard(whole, ahead(distance)), received, distance);
      if (!is_neighbour(behind(distance))) own.add_(received);
    }
    neighbours_.finish();
  }

  std::unique_ptr<Collectives> split(const Team& team) override {
    return std::make_unique<CpuCollectives>(rendezvous_, team, gloo_);
  }

  // All teams or none, so that every rank of the job counts the same collectives.
  Tensor share_memory(Bytes size, const std::vector<Range>& own) override {
    SHARDFIT_ASSERT(!shared_);
    if (!all_are_neighbours_) return {};
    if (this->size() > kMostRanksOnSmallPages && !holds_everywhere(SharedPages::can_be_huge())) return {};
    std::optional<File> file;
    if (rank() == 0) file = SharedPages::create_file(size);
    const int descriptor = std::stoi(rendezvous_.share(std::to_string(file ? file->descriptor() : -1))[team_.first]);
    if (rank() > 0 && descriptor >= 0) file = neighbours_.open_file(team_.first, descriptor);
    std::unique_ptr<SharedPages> pages = file ? SharedPages::map(std::move(*file), size) : nullptr;
    if (!holds_everywhere(pages != nullptr)) return {};

    shared_ = std::move(pages);
    shared_->take(own);
    rendezvous_.share("taken");
    shared_->visit();
    return shared_->bytes();
  }

 private:
  int ahead(int distance) const { return (rank() + distance) % size(); }
  int behind(int distance) const { return ahead(size() - distance); }
  bool is_neighbour(int other) const { return neighbours_.has(team_.member(other)); }
  bool is_shared(const Tensor& tensor) const { return shared_ && tensor.is_alias_of(shared_->bytes()); }

  // On all ranks of the job.
  bool holds_everywhere(bool here) const {
    return std::ranges::count(rendezvous_.share(here ? "yes" : "no"), "no") == 0;
  }

  void offer(const Tensor& whole) {
    SHARDFIT_ASSERT(whole.is_contiguous());
    neighbours_.offer(whole.const_data_ptr(), bytes_of(whole));
  }

  // Copies what a neighbour has where this rank has `part` of `whole`.
  void read(int neighbour, const Tensor& whole, const Tensor& part, const Tensor& into) const {
    const Bytes offset{(part.storage_offset() - whole.storage_offset()) * whole.element_size()};
    neighbours_.read(team_.member(neighbour), offset, into.data_ptr(), bytes_of(part));
  }

  // Sends to the rank `distance` ahead, while receiving from the one as far behind. Neighbours are left out.
  void swap(const Tensor& outgoing, const Tensor& incoming, int distance) {
    const auto message = [this](int other, const Tensor& tensor) {
      return is_neighbour(other) ? std::nullopt : std::optional(GlooLinks::Message{team_.member(other), tensor});
    };
    gloo_->swap(message(ahead(distance), outgoing), message(behind(distance), incoming));
  }

  const Rendezvous& rendezvous_;
  const Team team_;
  Neighbours neighbours_;
  const bool all_are_neighbours_;    // Within each team of the job.
  std::shared_ptr<GlooLinks> gloo_;  // Unless they are.
  std::unique_ptr<SharedPages> shared_;
};

}  // namespace

std::unique_ptr<Collectives> connect_cpus(const Rendezvous& rendezvous) {
  return std::make_unique<CpuCollectives>(rendezvous, Team{.size = rendezvous.world().size}, nullptr);
}

}  // namespace shardfit
