#include "arch/estimate.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr int kMaxCount = 100'000;

void check(const EstimateInputs& inputs) {
  if (inputs.stage != 2 && inputs.stage != 3) {
    throw UserError(fmt::format("DeepSpeed has no estimate for stage {}. Choose stage 2 or 3.", inputs.stage));
  }
  if (std::min(inputs.gpus_per_node, inputs.nodes) < 1 || std::max(inputs.gpus_per_node, inputs.nodes) > kMaxCount) {
    throw UserError(fmt::format("num_gpus_per_node is {} and num_nodes is {}. Give each a number from 1 to {}.",
                                inputs.gpus_per_node, inputs.nodes, with_commas(kMaxCount)));
  }
}

double gpus(const EstimateInputs& inputs) { return static_cast<double>(inputs.gpus_per_node) * inputs.nodes; }

double share(const EstimateInputs& inputs, double bytes_each) {
  return std::trunc(bytes_each * inputs.parameters / gpus(inputs));
}

Bytes whole(double bytes) {
  if (!(bytes < 0x1p63)) throw UserError("the estimate is beyond 8 EiB. Give fewer parameters or GPUs.");
  return {static_cast<int64_t>(bytes)};
}

double in_gib(double bytes) { return std::trunc(bytes) / static_cast<double>(gib(1).count); }
int64_t in_millions(double count) { return static_cast<int64_t>(count / 1e6); }

std::vector<DeepSpeedNeed> stage2_needs(const EstimateInputs& inputs) {
  const double p = inputs.parameters;
  return {{.offload_optimizer = true,
           .host = whole(p * std::max(4 * gpus(inputs), 16.0) * inputs.host_margin),
           .gpu = whole(2 * p)},
          {.host = whole(p * 4 * inputs.gpus_per_node * inputs.host_margin), .gpu = whole(2 * p + share(inputs, 18))}};
}

std::vector<DeepSpeedNeed> stage3_needs(const EstimateInputs& inputs) {
  const double p = inputs.parameters;
  const double node_share = 1.0 / inputs.nodes;
  const double loading = 4 * inputs.gpus_per_node;  // Without zero.Init each rank builds the whole model in fp32.
  std::vector<DeepSpeedNeed> needs;
  const auto add = [&](bool weights, bool optimizer, double host_with_init, double host_without, double sharded) {
    const Bytes gpu = whole(4 * inputs.largest + sharded);
    needs.push_back({weights, optimizer, true, whole(host_with_init * inputs.host_margin), gpu});
    needs.push_back({weights, optimizer, false, whole(host_without * inputs.host_margin), gpu});
  };
  add(true, true, p * 18 * node_share, p * std::max(loading, 18 * node_share), 0);
  add(false, true, p * 16 * node_share, p * std::max(loading, 16 * node_share), share(inputs, 2));
  add(false, false, inputs.largest * loading, p * loading, share(inputs, 18));
  return needs;
}

std::string row(const DeepSpeedNeed& need, int stage) {
  const auto device = [](bool offloaded) { return offloaded ? "OffloadDeviceEnum.cpu" : "none"; };
  std::string options = fmt::format("offload_optimizer={}", device(need.offload_optimizer));
  if (stage == 3) {
    options = fmt::format("offload_param={}, {}, zero_init={:d}", device(need.offload_param), options, need.zero_init);
  }
  return fmt::format(" {:7.2f}GB | {:6.2f}GB | {}\n", in_gib(need.host.count), in_gib(need.gpu.count), options);
}

}  // namespace

EstimateInputs estimate_inputs(const ModelSpec& model, int stage, int gpus_per_node, int nodes) {
  std::map<std::string, int64_t> modules;
  std::string largest;
  for (const TensorSpec& tensor : model.all_tensors()) {
    // transformers holds all of a layer's experts in one module.
    const std::size_t end =
        tensor.role == Role::kStack ? tensor.name.find('.', tensor.name.rfind("experts")) : tensor.name.rfind('.');
    const std::string name = tensor.name.substr(0, end);
    const int64_t size = modules[name] += tensor.elements();
    if (size > modules[largest]) largest = name;
  }
  return {.stage = stage,
          .gpus_per_node = gpus_per_node,
          .nodes = nodes,
          .parameters = static_cast<double>(model.parameters()),
          .largest = static_cast<double>(modules[largest]),
          .largest_name = largest};
}

std::vector<DeepSpeedNeed> deepspeed_needs(const EstimateInputs& inputs) {
  check(inputs);
  return inputs.stage == 3 ? stage3_needs(inputs) : stage2_needs(inputs);
}

std::string deepspeed_estimate(const EstimateInputs& inputs) {
  std::string rows;
  for (const DeepSpeedNeed& need : deepspeed_needs(inputs)) rows += row(need, inputs.stage);
  return fmt::format(
      "Estimated memory needed for params, optim states and gradients for a:\n"
      "HW: Setup with {} node{}, {} GPU{} per node.\n"
      "SW: Model with {}M total params{}.\n"
      "  per CPU  |  per GPU |   Options\n{}",
      inputs.nodes, inputs.nodes > 1 ? "s" : "", inputs.gpus_per_node, inputs.gpus_per_node > 1 ? "s" : "",
      in_millions(inputs.parameters),
      inputs.stage == 3 ? fmt::format(", {}M largest layer params", in_millions(inputs.largest)) : "", rows);
}

std::string explain_estimate(const EstimateInputs& inputs) {
  check(inputs);
  const int stage = inputs.stage;
  const std::string parameters = with_commas(static_cast<int64_t>(inputs.parameters));
  const double fixed = stage == 3 ? 4 * inputs.largest : 2 * inputs.parameters;
  const auto plus_share = [&](int bytes_each, std::string_view condition, std::string_view meaning) {
    return fmt::format("  {:.2f} {}: that {:.2f}, plus {:.2f} for {} bytes x {} parameters / {}\n    ({}).\n",
                       in_gib(fixed + share(inputs, bytes_each)), condition, in_gib(fixed),
                       in_gib(share(inputs, bytes_each)), bytes_each, parameters,
                       counted(int64_t{inputs.gpus_per_node} * inputs.nodes, "GPU"), meaning);
  };

  std::string text = "Where the per-GPU figures come from (the table's GB are GiB):\n";
  if (stage == 3) {
    text += fmt::format(
        "  {:.2f} with everything offloaded: 4 bytes x {} parameters of the largest single module\n"
        "    (the 16-bit weight and gradient of {}, whole on every GPU).\n",
        in_gib(fixed), with_commas(static_cast<int64_t>(inputs.largest)), inputs.largest_name);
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
