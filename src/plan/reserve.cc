#include "plan/reserve.h"

#include <algorithm>

#include "base/scratch.h"

namespace shardfit {
namespace {

// Measured with bench/memory.py: libtorch's relocated pages and operator tables, Gloo, and thread stacks.
constexpr Bytes kCpuRuntime = mib(80);
constexpr Bytes kCpuPerThread = mib(12);  // Mostly the panels that BLAS packs its operands into.
constexpr Bytes kLauncher = mib(8);

// Not measured: allowances, from PyTorch's source and the figures that its users report.
constexpr Bytes kCudaContext = mib(768);  // With the kernels' code, and what the driver holds back.
constexpr Bytes kCudaBlas = mib(64);
constexpr Bytes kNccl = mib(768);
constexpr Bytes kCudaHostRuntime = gib(2);

constexpr Bytes kFloat = size_of(DType::kFloat32);

// The CPU kernel takes one row at a time, in fp32, and allocates its results.
Bytes cpu_attention(const ModelSpec& spec, const Placement& placement, int64_t longest_row) {
  const int64_t copies = placement.compute == DType::kFloat32 ? 1 : 2;
  return kFloat * (copies * longest_row * (spec.qkv_width() + 2 * spec.attention_width()));
}

// The backward's results and scratch, which exceed the forward's.
Bytes cuda_attention(const BufferInputs& inputs, const Placement& placement) {
  const ModelSpec& spec = inputs.spec;
  const Bytes element = size_of(placement.compute);
  if (cuda_attention_kernel(placement.compute, spec.head_dim, inputs.hardware.compute_capability) ==
      AttentionKernel::kFlash) {
    const int64_t tokens = placement.limits.pass_tokens;
    const int64_t padded_tokens = tokens + 128 * std::min(placement.limits.rows, tokens);
    return element * (tokens * (spec.qkv_width() + 2 * spec.attention_width())) +
           kFloat * (padded_tokens * spec.heads * (round_up(spec.head_dim, 64) + 1));
  }
  // One row at a time: k and v repeated for every head, three results, and two fp32 temporaries.
  return (element * 5 + kFloat * 2) * (round_up(inputs.longest_row, 128) * spec.heads * round_up(spec.head_dim, 64));
}

}  // namespace

void list_reserves(const BufferInputs& inputs, const Placement& placement, std::vector<Buffer>& buffers) {
  const auto add = [&](std::string_view name, Tier tier, Lifetime lifetime, Bytes size) {
    if (size.count > 0) buffers.push_back({name, Category::kReserve, tier, lifetime, size});
  };
  add("rows", Tier::kHost, Lifetime::kRun, inputs.data);
  if (inputs.kind == DeviceKind::kCpu) {
    add("runtime", Tier::kDevice, Lifetime::kRun, kCpuRuntime + kCpuPerThread * inputs.hardware.threads);
    add("attention_temporaries", Tier::kDevice, Lifetime::kPass,
        cpu_attention(inputs.spec, placement, inputs.longest_row));
    return;
  }
  add("runtime", Tier::kHost, Lifetime::kRun, kCudaHostRuntime);
  add("cuda_context", Tier::kDevice, Lifetime::kRun, kCudaContext + kCudaBlas);
  if (placement.ranks > 1) add("nccl", Tier::kDevice, Lifetime::kRun, kNccl);
  // The allocator keeps a pool for each stream, and two streams run portable ops: compute and reduce.
  add("op_temporaries", Tier::kDevice, Lifetime::kPass, kFloat * (2 * kPortableTemporaries * kPortableSliceElements));
  add("attention_temporaries", Tier::kDevice, Lifetime::kPass, cuda_attention(inputs, placement));
}

Bytes launcher_memory(Bytes data) { return kLauncher + data; }

}  // namespace shardfit
