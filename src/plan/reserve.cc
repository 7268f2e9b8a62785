#include "plan/reserve.h"

#include <algorithm>

#include "base/embedding_scratch.h"
#include "base/scratch.h"
#include "plan/tower.h"

namespace shardfit {
namespace {

// Measured with bench/memory.py: libtorch's relocated pages and operator tables, Gloo, and thread stacks.
constexpr Bytes kCpuRuntime = mib(80);
constexpr Bytes kCpuPerThread = mib(12);  // Mostly the panels that BLAS packs its operands into.

// Not measured: allowances, from PyTorch's source and the figures that its users report.
constexpr Bytes kCudaContext = mib(768);  // With the kernels' code.
constexpr Bytes kCudaBlas = mib(64);
constexpr Bytes kCudaSlack = mib(384);  // Blocks that the caching allocator has split and cannot reuse.
constexpr Bytes kNccl = mib(768);
constexpr Bytes kNcclSubgroups = mib(768);  // The communicators of a shard group, and across the replicas.
constexpr Bytes kCudaHostRuntime = gib(2);

// Of the layer that takes the most.
Bytes attention_temporaries(const BufferInputs& inputs, const Placement& placement) {
  Bytes most;
  std::vector<AttentionLoad> loads = inputs.layout.attentions;
  if (inputs.spec.reads_images && inputs.spec.tower->tokens_attend_both_ways) {
    // A pass with images takes another kernel than one with text alone, and either may need more.
    loads.reserve(2 * loads.size());
    for (const AttentionLoad& load : inputs.layout.attentions) loads.emplace_back(load).unusual = true;
  }
  for (AttentionLoad load : loads) {
    load.compute = placement.compute;
    load.tokens = placement.limits.pass_tokens;
    load.rows = std::min(placement.limits.rows, load.tokens);
    load.longest_row = inputs.longest_row;
    Bytes unfolded;  // Copies of q, k, v, the output, its gradient and the log sums. See ops/forked_attention.h.
    if (inputs.shares_prompts) {
      load.tokens *= 2;
      load.rows *= 2;
      unfolded = (size_of(load.compute) * ((3 * load.heads + 2 * load.kv_heads) * load.head_dim) +
                  kFloatSize * (load.heads + 1)) *
                 load.tokens;
    }
    const AttentionKernel kernel =
        cuda_attention_kernel(load.compute, load.head_dim, inputs.hardware.compute_capability, load.unusual);
    const int64_t at_once = placement.limits.kv_heads_at_once(load.kv_heads);
    Bytes copies;  // Of a group's output and of its gradient, which the kernels want dense.
    if (inputs.kind == DeviceKind::kCuda && kernel != AttentionKernel::kPortable && at_once < load.kv_heads) {
      load.heads = load.heads / load.kv_heads * at_once;
      load.kv_heads = at_once;
      copies = size_of(load.compute) * (2 * load.tokens * load.heads * load.head_dim);
    }
    most = std::max(
        most, unfolded + (inputs.kind == DeviceKind::kCpu ? cpu_attention_temporaries(load, inputs.hardware.threads)
                                                          : cuda_attention_temporaries(kernel, load) + copies));
  }
  return std::max({most, delta_rule_temporaries(inputs, placement.limits, inputs.longest_row),
                   tower_temporaries(inputs, placement, /*trains=*/true)});
}

}  // namespace

Bytes delta_rule_temporaries(const BufferInputs& inputs, const SweepLimits& limits, int64_t longest_backward) {
  Bytes most;
  const int64_t rows = std::min(limits.rows, limits.pass_tokens);
  for (const LayerLayout& layer : inputs.layout.layers) {
    const std::optional<DeltaShape>& shape = layer.block.delta_rule;
    if (!shape) continue;
    most = std::max(most, inputs.kind == DeviceKind::kCpu
                              ? cpu_delta_temporaries(*shape, rows, longest_backward, inputs.hardware.threads)
                              : cuda_delta_temporaries(*shape, limits.pass_tokens));
  }
  return most;
}

Bytes tower_temporaries(const BufferInputs& inputs, Placement placement, bool trains) {
  if (!inputs.layout.tower) return {};
  const TowerSpec& tower = *inputs.spec.tower;
  const ModelLayout& layout = inputs.layout.tower->stack;
  placement.limits = tower_limits(tower, placement.limits);
  // A CPU's forward holds no row. FlashAttention's pads none.
  const bool has_backward = trains && backward_layers(layout) > 0;
  if (!has_backward) placement.limits.rows = 0;
  const int64_t longest = has_backward || inputs.kind == DeviceKind::kCuda ? placement.limits.largest_image : 0;
  return attention_temporaries({tower.stack, layout, inputs.kind, inputs.hardware, longest}, placement);
}

void list_reserves(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                   std::vector<Buffer>& buffers) {
  const auto add = [&](std::string_view name, Tier tier, Lifetime lifetime, Bytes size) {
    if (size.count > 0) buffers.push_back({name, Category::kReserve, tier, lifetime, size});
  };
  add("rows", Tier::kHost, Lifetime::kRun, inputs.data);
  add("image_decoding", Tier::kHost, Lifetime::kRun, inputs.decoding);
  if (inputs.vectors.with_gradient > 0) {
    add("loss_temporaries", Tier::kHost, Lifetime::kStep,
        embedding_loss_temporaries(inputs.vectors.all, inputs.spec.hidden));
  }
  if (inputs.kind == DeviceKind::kCpu) {
    add("runtime", Tier::kDevice, Lifetime::kRun, kCpuRuntime + kCpuPerThread * inputs.hardware.threads);
    add("attention_temporaries", Tier::kDevice, Lifetime::kPass, attention_temporaries(inputs, placement));
    return;
  }
  add("runtime", Tier::kHost, Lifetime::kRun, kCudaHostRuntime);
  add("cuda_context", Tier::kDevice, Lifetime::kRun, kCudaContext + kCudaBlas);
  add("fragmentation", Tier::kDevice, Lifetime::kRun, kCudaSlack);
  if (placement.ranks > 1)
    add("nccl", Tier::kDevice, Lifetime::kRun, kNccl + (placement.replicas > 1 ? kNcclSubgroups : Bytes{}));
  // The shard group's communicator is made after free memory is read, and may go as far beyond its allowance.
  const Bytes beyond = inputs.hardware.taken_at_start - start_allowance(placement);
  add("beyond_allowance", Tier::kDevice, Lifetime::kRun, beyond * (placement.replicas > 1 ? 2 : 1));
  // The allocator keeps a pool for each stream, and two streams run portable ops: compute and reduce.
  const Bytes pool = kFloatSize * (kPortableTemporaries * kPortableSliceElements);
  add("op_temporaries", Tier::kDevice, Lifetime::kPass, pool * 2);
  if (placement.gradient != DType::kFloat32 && rank.gradients.offloaded()) {
    // That stream then rounds the gradients, a group's shard at a time.
    const int64_t slice = std::min(kPortableSliceElements, inputs.layout.trained.largest / placement.shards());
    add("download_temporaries", Tier::kDevice, Lifetime::kPass, kFloatSize * (kPortableTemporaries * slice));
  }
  add("attention_temporaries", Tier::kDevice, Lifetime::kPass, attention_temporaries(inputs, placement));
}

Bytes start_allowance(const Placement& placement) { return kCudaContext + (placement.ranks > 1 ? kNccl : Bytes{}); }

}  // namespace shardfit
