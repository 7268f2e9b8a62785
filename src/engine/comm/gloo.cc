#include "comm/gloo.h"

#include <fmt/core.h>

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/error.h"
#include "base/network.h"
#include "base/text.h"

namespace shardfit {
namespace {

// Where the other ranks can reach this one. Gloo's own choice, the address of the host's name, is often loopback.
std::string reachable_address(const Rendezvous& rendezvous) {
  const World& world = rendezvous.world();
  if (world.one_machine) return "127.0.0.1";  // All ranks are on this machine, so nothing need listen beyond it.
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

}  // namespace

GlooLinks::GlooLinks(const Rendezvous& rendezvous) {
  using Gloo = c10d::ProcessGroupGloo;
  const World& world = rendezvous.world();
  c10::intrusive_ptr<Gloo::Options> options;
  if (environment("GLOO_SOCKET_IFNAME") && !world.one_machine) {
    options = Gloo::Options::create_default(rendezvous.timeout());
  } else {
    options = Gloo::Options::create(rendezvous.timeout());
    options->devices = {Gloo::createDeviceForHostname(reachable_address(rendezvous))};
  }
  group_ = std::make_unique<Gloo>(rendezvous.store("gloo"), world.rank, world.size, options);
}

GlooLinks::~GlooLinks() = default;

void GlooLinks::swap(const std::optional<Message>& outgoing, const std::optional<Message>& incoming) {
  std::vector<Tensor> sent;
  std::vector<Tensor> received;
  std::vector<c10::intrusive_ptr<c10d::Work>> transfers;
  try {
    if (incoming) {
      received = {incoming->tensor};
      transfers.push_back(group_->recv(received, incoming->rank, /*tag=*/0));
    }
    if (outgoing) {
      sent = {outgoing->tensor};
      transfers.push_back(group_->send(sent, outgoing->rank, /*tag=*/0));
    }
    for (const auto& transfer : transfers) transfer->wait();
  } catch (const std::exception& error) {
    throw LostTouch(fmt::format("rank {} lost touch with another rank: {}", group_->getRank(), error.what()));
  }
}

}  // namespace shardfit
