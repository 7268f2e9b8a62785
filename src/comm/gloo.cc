// Collectives built from Gloo's send and receive. Its own all-gather and reduce-scatter allocate a temporary of the
// full size, and take three times as long.
#include <fmt/core.h>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/error.h"
#include "base/text.h"
#include "comm/rendezvous.h"
#include "device/tier_check.h"
#include "launch/network.h"

namespace shardfit {
namespace {

// Where the other ranks can reach this one. Gloo's own choice, the address of the host's name, is often loopback.
std::string reachable_address(const Rendezvous& rendezvous) {
  const World& world = rendezvous.world();
  if (world.listener) return "127.0.0.1";  // All ranks are on this machine, so nothing need listen beyond it.
  std::string own = local_address_toward(world.address);
  const auto addresses = rendezvous.store("addresses");
  addresses->set(std::to_string(world.rank), own);
  // On the first node MASTER_ADDR may be such a name too. Then the route to any other node serves.
  for (int rank = 0; rank < world.size && is_loopback(own); ++rank) {
    const std::string other = addresses->get_to_str(std::to_string(rank));
    if (!is_loopback(other)) return local_address_toward(other);
  }
  return own;
}

class GlooCollectives : public Collectives {
 public:
  explicit GlooCollectives(const Rendezvous& rendezvous)
      : Collectives(rendezvous.world().rank, rendezvous.world().size) {
    using Gloo = c10d::ProcessGroupGloo;
    c10::intrusive_ptr<Gloo::Options> options;
    if (environment("GLOO_SOCKET_IFNAME") && !rendezvous.world().listener) {
      options = Gloo::Options::create_default(rendezvous.timeout());
    } else {
      options = Gloo::Options::create(rendezvous.timeout());
      options->devices = {Gloo::createDeviceForHostname(reachable_address(rendezvous))};
    }
    group_ = c10::make_intrusive<Gloo>(rendezvous.store("gloo"), rank(), size(), options);
  }

  void all_gather(const Tensor& whole) override {
    check_operands("all_gather", {&whole});
    for (int distance = 1; distance < size(); ++distance) {
      swap(shard(whole, rank()), shard(whole, behind(distance)), distance);
    }
  }

  void reduce_scatter(const Tensor& whole, const Tensor& scratch) override {
    check_operands("reduce_scatter", {&whole, &scratch});
    const Tensor own = shard(whole, rank());
    const Tensor received = scratch.narrow(0, 0, own.numel());
    for (int distance = 1; distance < size(); ++distance) {
      swap(shard(whole, ahead(distance)), received, distance);
      own.add_(received);
    }
  }

 private:
  int ahead(int distance) const { return (rank() + distance) % size(); }
  int behind(int distance) const { return ahead(size() - distance); }

  // Sends to the rank `distance` ahead, while receiving from the one as far behind.
  void swap(const Tensor& outgoing, const Tensor& incoming, int distance) {
    std::vector<Tensor> sent{outgoing};
    std::vector<Tensor> received{incoming};
    try {
      const auto receiving = group_->recv(received, behind(distance), /*tag=*/0);
      const auto sending = group_->send(sent, ahead(distance), /*tag=*/0);
      receiving->wait();
      sending->wait();
    } catch (const std::exception& error) {
      throw RunError(fmt::format("rank {} lost touch with another rank: {}", rank(), error.what()));
    }
  }

  c10::intrusive_ptr<c10d::ProcessGroupGloo> group_;
};

}  // namespace

std::unique_ptr<Collectives> connect_gloo(const Rendezvous& rendezvous) {
  return std::make_unique<GlooCollectives>(rendezvous);
}

}  // namespace shardfit
