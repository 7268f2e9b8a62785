#include "plan/reserve.h"

#include <algorithm>

#include "base/embedding_scratch.h"
#include "base/scratch.h"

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

AttentionLoad attention_load(const BufferInputs& inputs, const Placement& placement) {
  const ModelSpec& spec = inputs.spec;
  return {.compute = placement.compute,
          .heads = spec.heads,
          .kv_heads = spec.kv_heads,
          .head_dim = spec.head_dim,
          .tokens = placement.limits.pass_tokens,
          .rows = std::min(placement.limits.rows, placement.limits.pass_tokens),
          .longest_row = inputs.longest_row,
          .unusual = spec.score_cap > 0 || spec.prefix_end_id.has_value() || spec.attention_dropout > 0,
          .window = spec.windows.empty() || std::ranges::min(spec.windows) == 0 ? 0 : std::ranges::max(spec.windows)};
}

}  // namespace

void list_reserves(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                   std::vector<Buffer>& buffers) {
  const auto add = [&](std::string_view name, Tier tier, Lifetime lifetime, Bytes size) {
    if (size.count > 0) buffers.push_back({name, Category::kReserve, tier, lifetime, size});
  };
  add("rows", Tier::kHost, Lifetime::kRun, inputs.data);
  if (inputs.vectors.with_gradient > 0) {
    add("loss_temporaries", Tier::kHost, Lifetime::kStep,
        embedding_loss_temporaries(inputs.vectors.all, inputs.spec.hidden));
  }
  const AttentionLoad load = attention_load(inputs, placement);
  if (inputs.kind == DeviceKind::kCpu) {
    add("runtime", Tier::kDevice, Lifetime::kRun, kCpuRuntime + kCpuPerThread * inputs.hardware.threads);
    add("attention_temporaries", Tier::kDevice, Lifetime::kPass,
        cpu_attention_temporaries(load, inputs.hardware.threads));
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
  const AttentionKernel kernel =
      cuda_attention_kernel(load.compute, load.head_dim, inputs.hardware.compute_capability, load.unusual);
  add("attention_temporaries", Tier::kDevice, Lifetime::kPass, cuda_attention_temporaries(kernel, load));
}

Bytes start_allowance(const Placement& placement) { return kCudaContext + (placement.ranks > 1 ? kNccl : Bytes{}); }

}  // namespace shardfit
