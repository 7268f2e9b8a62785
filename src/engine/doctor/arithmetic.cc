// The ops: whether they are right, and how fast the three kinds run that make up a step.
#include <ATen/Parallel.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <functional>
#include <limits>

#include "doctor/op_checks.h"
#include "doctor/workbench.h"
#include "ops/product_kernels.h"

namespace shardfit {
namespace {

constexpr double kCrowdedShare = 0.15;
// Most of a plan's time rests on this rate, so it is watched for longer than a neighbour's burst of work lasts.
constexpr int kProductSamples = 31;

// Cuts consecutive operands out of a room, and fills them. Values that vary keep a device at the power that a job
// draws.
class Operands {
 public:
  Operands(Workbench& bench, Stream& stream, Tier tier = Tier::kDevice)
      : bench_(bench), stream_(stream), bytes_(bench.room(at::kByte, tier)) {}

  Tensor take(at::ScalarType type, int64_t rows, int64_t columns) {
    constexpr int64_t kPattern = 1 << 16;
    const int64_t size = rows * columns * static_cast<int64_t>(at::elementSize(type));
    const Tensor flat = bytes_.narrow(0, used_, size).view(type);
    used_ += round_up(size, 4096);
    bench_.run(stream_, [&] {
      const Tensor pattern = flat.narrow(0, 0, std::min(kPattern, flat.numel())).uniform_(0.25, 1);
      for (const Tensor& part : flat.narrow(0, pattern.numel(), flat.numel() - pattern.numel()).split(kPattern)) {
        part.copy_(pattern.narrow(0, 0, part.numel()));
      }
    });
    return flat.view({rows, columns});
  }

 private:
  Workbench& bench_;
  Stream& stream_;
  Tensor bytes_;
  int64_t used_ = 0;
};

// Sizes that fill a GPU, if it has room for them.
bool large(const Workbench& bench) { return bench.on_gpu() && bench.room_size() >= mib(512); }

// The three products of a linear layer, in FLOP per second.
double product_rate(Workbench& bench, DType type) {
  const int64_t tokens = large(bench) ? 4096 : 1024;
  const int64_t inputs = large(bench) ? 4096 : 576;
  const int64_t outputs = large(bench) ? 4096 : 1536;
  Stream& compute = bench.streams.compute;
  Operands operands(bench, compute);
  const Tensor x = operands.take(scalar_type(type), tokens, inputs);
  const Tensor d_x = operands.take(scalar_type(type), tokens, inputs);
  const Tensor weight = operands.take(scalar_type(type), outputs, inputs);
  const Tensor y = operands.take(scalar_type(type), tokens, outputs);
  const Tensor d_weight = operands.take(at::kFloat, outputs, inputs);
  const auto products = [&] {
    ops::matmul(y, x, weight.t(), ops::Into::kReplace);
    ops::matmul(d_x, y, weight, ops::Into::kReplace);
    ops::matmul(d_weight, y.t(), x, ops::Into::kAdd);
  };
  return 6.0 * tokens * inputs * outputs / bench.seconds_of(compute, products, kProductSamples);
}

// What the rank's cores can multiply and add at most, in FLOP per second. MFU is a share of this.
double peak_rate(Workbench& bench, bool bf16_instructions) {
  double flop = 0;
  const auto on_every_core = [&] {
    const auto burst = [&](int64_t /*begin*/, int64_t /*end*/, double /*sum*/) {
      return ops::kernels::run_at_peak(bf16_instructions);
    };
    flop = at::parallel_reduce(0, at::get_num_threads(), 1, 0.0, burst, std::plus());
  };
  // The best counts: a neighbour's work can only lower this rate, and would flatter every run.
  double seconds = std::numeric_limits<double>::infinity();
  for (int i = 0; i < kProductSamples; ++i)
    seconds = std::min(seconds, bench.seconds_of(bench.streams.compute, on_every_core, 1));
  return flop / seconds;
}

// Forward and backward, in FLOP per second as RowCost counts them.
double attention_rate(Workbench& bench, DType type) {
  constexpr int32_t kRows = 3;
  const int32_t length = large(bench) ? 1024 : 320;
  const ops::AttentionShape shape{.heads = large(bench) ? 32 : 9,
                                  .kv_heads = large(bench) ? 8 : 3,
                                  .head_dim = large(bench) ? 128 : 64,
                                  .compute_capability = bench.request.hardware.compute_capability};
  const int64_t tokens = int64_t{kRows} * length;
  const int64_t width = shape.heads * shape.head_dim;
  Stream& compute = bench.streams.compute;
  Operands operands(bench, compute);
  const Tensor given = operands.take(scalar_type(type), tokens, width + 2 * shape.kv_heads * shape.head_dim);
  const Tensor qkv = operands.take(scalar_type(type), tokens, given.size(1));
  const Tensor out = operands.take(scalar_type(type), tokens, width);
  const Tensor d_out = operands.take(scalar_type(type), tokens, width);
  const Tensor log_sums = operands.take(at::kFloat, shape.heads, tokens);
  ops::PackedRows rows{.device_bounds = operands.take(at::kFloat, 1, kRows + 1).view(at::kInt).view(-1)};
  for (int32_t row = 0; row <= kRows; ++row) rows.bounds.push_back(row * length);
  bench.run(compute, [&] {
    for (int32_t row = 0; row <= kRows; ++row) rows.device_bounds.narrow(0, row, 1).fill_(rows.bounds[row]);
  });
  return 6.0 * width * length * tokens / bench.seconds_of(compute, [&] {
    qkv.copy_(given);  // The backward overwrites it.
    ops::attention(out, log_sums, qkv, rows, shape);
    ops::attention_backward(qkv, d_out, out, log_sums, rows, shape);
  });
}

// Bytes per second in AdamW, which reads four arrays and writes three.
double memory_rate(Workbench& bench, Stream& stream, Tier tier) {
  constexpr int64_t kStagger = 17 * 1024;  // Arrays that lie a power of two apart would compete for the caches' sets.
  const int64_t elements = bench.room_size().count / 16 - kStagger;
  Operands operands(bench, stream, tier);
  std::array<Tensor, 4> arrays;
  for (Tensor& array : arrays) array = operands.take(at::kFloat, 1, elements).view(-1);
  const ops::AdamStep step{.learning_rate = 1e-4, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8};
  return 28.0 * elements /
         bench.seconds_of(stream, [&] { ops::adamw(arrays[0], arrays[1], arrays[2], arrays[3], step); });
}

// For how long the compute stream has been ready to run, while something else had its core. 0 if Linux does not say.
double seconds_without_a_core(Workbench& bench) {
  double running = 0;
  double waiting = 0;
  bench.run(bench.streams.compute, [&] { std::ifstream("/proc/thread-self/schedstat") >> running >> waiting; });
  return waiting / 1e9;
}

// Returns whether all passed.
bool check_precision(Workbench& bench, DType type, Checkup& checkup) {
  const std::string area = fmt::format("{} ops", name_of(type));
  if (!bench.has(type)) {
    checkup.checks.push_back({area, "all", CheckResult::kSkipped, "this card has no bf16 arithmetic"});
    return true;
  }
  std::vector<OpCheck> checks;
  bench.run(bench.streams.compute, [&] {
    checks =
        check_ops(bench.room(at::kByte).device(), type, bench.request.hardware.compute_capability, Thoroughness::kFull);
  });
  for (const OpCheck& check : checks) {
    checkup.checks.push_back(
        {area, check.op, check.passed() ? CheckResult::kPassed : CheckResult::kFailed,
         check.passed() ? fmt::format("off by {:.2g}, of {:.2g} allowed", check.error, check.limit) : check.failure});
  }
  return std::ranges::all_of(checks, &OpCheck::passed);
}

}  // namespace

void examine_arithmetic(Workbench& bench, Checkup& checkup) {
  bool right = true;
  for (const DType type : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    right = check_precision(bench, type, checkup) && right;
  }
  if (!bench.holds_for_all(right)) return;  // The speed of a wrong op says nothing, and it may throw.

  const DType half = bench.has(DType::kBFloat16) ? DType::kBFloat16 : DType::kFloat16;
  Rates& rates = checkup.rates;
  const double start = Timeline::now();
  const double waited = seconds_without_a_core(bench);
  rates.fp32_flops = product_rate(bench, DType::kFloat32);
  rates.half_flops = product_rate(bench, half);
  if (!bench.on_gpu()) {
    rates.half_peak_flops = rates.fp32_peak_flops = peak_rate(bench, false);
    if (ops::kernels::has_bf16_instructions()) {
      rates.half_peak_flops = std::max(rates.fp32_peak_flops, peak_rate(bench, true));
    }
  }
  rates.fp32_attention_flops = attention_rate(bench, DType::kFloat32);
  rates.half_attention_flops = attention_rate(bench, half);
  rates.memory = memory_rate(bench, bench.streams.compute, Tier::kDevice);
  checkup.crowded = seconds_without_a_core(bench) - waited > kCrowdedShare * (Timeline::now() - start);
  rates.host_memory = bench.on_gpu() ? memory_rate(bench, bench.streams.host, Tier::kHost) : rates.memory;
}

}  // namespace shardfit
