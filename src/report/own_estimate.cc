#include "report/own_estimate.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "plan/buffers.h"

namespace shardfit {
namespace {

constexpr int64_t kRowTokens = 2048;
constexpr int kComputeCapability = 80;
constexpr int64_t kMostRanks = 1 << 20;

enum class Offload { kNothing, kMoments, kEverything };

RankPlacement place(const Placement& placement, int64_t elements, Offload offload) {
  const auto spread = [](int64_t count, bool on_host) { return on_host ? Spread{0, count} : Spread{count}; };
  const bool everything = offload == Offload::kEverything;
  return {.masters = spread(placement.master_elements(elements), everything),
          .replica = spread(placement.replica_elements(elements), everything),
          .gradients = spread(placement.gradient_elements(elements), everything),
          .moments = spread(placement.moment_elements(elements), offload != Offload::kNothing)};
}

}  // namespace

std::vector<OwnNeed> own_needs(const ModelSpec& spec, int stage, int gpus_per_node, int nodes) {
  if (int64_t{gpus_per_node} * nodes > kMostRanks) {
    throw UserError(fmt::format("the limit is {} in all. Lower --num_nodes.", counted(kMostRanks, "GPU")));
  }
  const Placement placement{.ranks = gpus_per_node * nodes,
                            .stage = stage,
                            .compute = DType::kBFloat16,
                            .gradient = DType::kBFloat16,
                            .limits = {kRowTokens, kRowTokens, 1, kRowTokens}};
  const ModelLayout layout = lay_out(spec, placement.ranks);
  const RankHardware card{.compute_capability = kComputeCapability};
  const BufferInputs inputs{spec, layout, DeviceKind::kCuda, card, kRowTokens, {}};

  std::vector<OwnNeed> needs;
  for (const auto& [offload, name] : {std::pair{Offload::kEverything, "weights, gradients and optimizer state"},
                                      {Offload::kMoments, "optimizer state"},
                                      {Offload::kNothing, "nothing"}}) {
    const auto buffers = list_buffers(inputs, placement, place(placement, layout.trained.elements, offload));
    needs.push_back({name, total(buffers, Tier::kHost) * gpus_per_node, total(buffers, Tier::kDevice)});
  }
  return needs;
}

std::string own_estimate(const std::vector<OwnNeed>& needs, int stage) {
  std::string text = fmt::format(
      "What shardfit needs at stage {} in bf16, for samples of up to {} and any batch size.\n"
      "These figures leave nothing out: state, activations, communication buffers and reserve.\n"
      "{:>12} | {:>12} | Offloaded\n",
      stage, counted(kRowTokens, "token"), "per host", "per GPU");
  for (const OwnNeed& need : needs) {
    text += fmt::format("{:>12} | {:>12} | {}\n", format_bytes(need.host), format_bytes(need.gpu), need.offloaded);
  }
  return text + "Any point in between works too. `shardfit plan` finds the one for your job and cards.\n";
}

}  // namespace shardfit
