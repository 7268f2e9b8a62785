#include "hub/estimate.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr int kMaxCount = 100'000;
constexpr double kHostMargin = 1.5;                         // DeepSpeed's additional_buffer_factor.
constexpr std::string_view kCpu = "OffloadDeviceEnum.cpu";  // Python up to 3.10 prints "cpu " here.

// Doubles, multiplied in DeepSpeed's order, so that every figure rounds as it does there.
struct Setup {
  double parameters;
  double largest;  // The parameters of the largest module, its children left out.
  std::string largest_name;
  double gpus_per_node;
  double nodes;

  double gpus() const { return gpus_per_node * nodes; }
  double share(double bytes_each) const { return std::trunc(bytes_each * parameters / gpus()); }
};

Setup make_setup(const ModelSpec& model, int stage, int gpus_per_node, int nodes) {
  if (stage != 2 && stage != 3) {
    throw UserError(fmt::format("DeepSpeed has no estimate for stage {}. Choose stage 2 or 3.", stage));
  }
  if (std::min(gpus_per_node, nodes) < 1 || std::max(gpus_per_node, nodes) > kMaxCount) {
    throw UserError(fmt::format("num_gpus_per_node is {} and num_nodes is {}. Give each a number from 1 to {}.",
                                gpus_per_node, nodes, with_commas(kMaxCount)));
  }
  std::map<std::string, int64_t> modules;
  std::string largest;
  for (const TensorSpec& tensor : model.all_tensors()) {
    const std::string name = tensor.name.substr(0, tensor.name.rfind('.'));
    const int64_t size = modules[name] += tensor.elements();
    if (size > modules[largest]) largest = name;
  }
  return {static_cast<double>(model.parameters()), static_cast<double>(modules[largest]), largest,
          static_cast<double>(gpus_per_node), static_cast<double>(nodes)};
}

double in_gib(double bytes) { return std::trunc(bytes) / static_cast<double>(gib(1).count); }
int64_t in_millions(double count) { return static_cast<int64_t>(count / 1e6); }

std::string row(double host, double gpu, std::string_view options) {
  return fmt::format(" {:7.2f}GB | {:6.2f}GB | {}\n", in_gib(host * kHostMargin), in_gib(gpu), options);
}

std::string stage2_rows(const Setup& setup) {
  const double p = setup.parameters;
  return row(p * std::max(4 * setup.gpus(), 16.0), 2 * p, fmt::format("offload_optimizer={}", kCpu)) +
         row(p * 4 * setup.gpus_per_node, 2 * p + setup.share(18), "offload_optimizer=none");
}

std::string stage3_rows(const Setup& setup) {
  const double p = setup.parameters;
  const double node_share = 1 / setup.nodes;
  const double loading = 4 * setup.gpus_per_node;  // Without zero.Init each rank builds the whole model in fp32.
  const auto pair = [&](std::string_view weights, std::string_view optimizer, double host_with_init,
                        double host_without, double sharded) {
    const std::string options = fmt::format("offload_param={}, offload_optimizer={}, zero_init=", weights, optimizer);
    const double gpu = 4 * setup.largest + sharded;
    return row(host_with_init, gpu, options + "1") + row(host_without, gpu, options + "0");
  };
  return pair(kCpu, kCpu, p * 18 * node_share, p * std::max(loading, 18 * node_share), 0) +
         pair("none", kCpu, p * 16 * node_share, p * std::max(loading, 16 * node_share), setup.share(2)) +
         pair("none", "none", setup.largest * loading, p * loading, setup.share(18));
}

}  // namespace

std::string deepspeed_estimate(const ModelSpec& model, int stage, int gpus_per_node, int nodes) {
  const Setup setup = make_setup(model, stage, gpus_per_node, nodes);
  return fmt::format(
      "Estimated memory needed for params, optim states and gradients for a:\n"
      "HW: Setup with {} node{}, {} GPU{} per node.\n"
      "SW: Model with {}M total params{}.\n"
      "  per CPU  |  per GPU |   Options\n{}",
      nodes, nodes > 1 ? "s" : "", gpus_per_node, gpus_per_node > 1 ? "s" : "", in_millions(setup.parameters),
      stage == 3 ? fmt::format(", {}M largest layer params", in_millions(setup.largest)) : "",
      stage == 3 ? stage3_rows(setup) : stage2_rows(setup));
}

std::string explain_estimate(const ModelSpec& model, int stage, int gpus_per_node, int nodes) {
  const Setup setup = make_setup(model, stage, gpus_per_node, nodes);
  const std::string parameters = with_commas(model.parameters());
  const double fixed = stage == 3 ? 4 * setup.largest : 2 * setup.parameters;
  const auto plus_share = [&](int bytes_each, std::string_view condition, std::string_view meaning) {
    return fmt::format("  {:.2f} {}: that {:.2f}, plus {:.2f} for {} bytes x {} parameters / {}\n    ({}).\n",
                       in_gib(fixed + setup.share(bytes_each)), condition, in_gib(fixed),
                       in_gib(setup.share(bytes_each)), bytes_each, parameters,
                       counted(int64_t{gpus_per_node} * nodes, "GPU"), meaning);
  };

  std::string text = "Where the per-GPU figures come from (the table's GB are GiB):\n";
  if (stage == 3) {
    text += fmt::format(
        "  {:.2f} with everything offloaded: 4 bytes x {} parameters of the largest single module\n"
        "    (the 16-bit weight and gradient of {}, whole on every GPU).\n",
        in_gib(fixed), with_commas(static_cast<int64_t>(setup.largest)), setup.largest_name);
    text += plus_share(2, "with the optimizer offloaded", "this GPU's share of the 16-bit weights");
    text += plus_share(18, "with nothing offloaded",
                       "2 for the weight, 4 for the gradient, 4 for the fp32 master, 8 for Adam's moments");
  } else {
    text += fmt::format(
        "  {:.2f} with the optimizer offloaded: 2 bytes x {} parameters\n"
        "    (the 16-bit weights, whole on every GPU).\n",
        in_gib(fixed), parameters);
    text += plus_share(18, "with nothing offloaded",
                       "6 for 16-bit and fp32 gradients, 4 for the fp32 master, 8 for Adam's moments");
  }
  return text + fmt::format(
                    "They leave out activations and logits, which grow with batch size and row length, {},\n"
                    "the CUDA context, NCCL's buffers and fragmentation. A run can need much more.\n",
                    stage == 3 ? "prefetched layers, buckets" : "the communication buckets");
}

}  // namespace shardfit
