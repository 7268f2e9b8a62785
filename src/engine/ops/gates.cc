#include "ops/gates.h"

#include <ATen/Parallel.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "base/error.h"
#include "base/scratch.h"
#include "ops/cpu.h"
#include "ops/delta_forms.h"
#include "ops/fused_launch.h"
#include "ops/gate_kernels.h"

namespace shardfit::ops {
namespace {

// ---- Portable

// Calls body(take), where take(matrix) is a view of some of its rows.
template <class Body>
void for_each_slice(const Tensor& x, const Body& body) {
  const int64_t step = std::max<int64_t>(1, kPortableSliceElements / x.size(1));
  for (int64_t first = 0; first < x.size(0); first += step) {
    body([&](const Tensor& matrix) { return matrix.slice(0, first, first + step); });
  }
}

void portable_gate(const Tensor& y, const Tensor& x, const Tensor& gate) {
  for_each_slice(x, [&](const auto& take) { take(y).copy_(take(gate).to(at::kFloat).sigmoid().mul_(take(x))); });
}

void portable_gate_backward(const Tensor& d_y, const Tensor& gate, const Tensor& x) {
  for_each_slice(x, [&](const auto& take) {
    const Tensor open = take(gate).to(at::kFloat).sigmoid();
    const Tensor d_x = open.mul(take(d_y));
    take(d_y).copy_(d_x);
    take(gate).copy_(open.neg_().add_(1).mul_(d_x).mul_(take(x)));
  });
}

Tensor by_head(const Tensor& x, const Norm& norm) { return x.unflatten(1, {-1, norm.weight.numel()}); }

Tensor scales_of(const Tensor& heads, const Norm& norm) {
  return heads.to(at::kFloat).square().mean(2, true).add_(norm.epsilon).rsqrt_();
}

void portable_norm(const Tensor& y, const Tensor& x, const Tensor& gate, const Norm& norm) {
  for_each_slice(x, [&](const auto& take) {
    const Tensor heads = by_head(take(x), norm);
    const Tensor open = at::silu(by_head(take(gate), norm).to(at::kFloat));
    by_head(take(y), norm).copy_(heads.mul(scales_of(heads, norm)).mul_(norm.weight).mul_(open));
  });
}

void portable_norm_backward(const Tensor& x, const Tensor& gate, const Tensor& d_weight, const Tensor& d_y,
                            const Norm& norm) {
  for_each_slice(x, [&](const auto& take) {
    const Tensor heads = by_head(take(x), norm), gates = by_head(take(gate), norm), upstream = by_head(take(d_y), norm);
    const Tensor scales = scales_of(heads, norm);
    const Tensor normed = heads.mul(scales);
    const Tensor open = at::silu(gates.to(at::kFloat));
    const Tensor d_normed = open.mul(upstream);
    if (d_weight.defined()) d_weight.add_(d_normed.mul(normed).flatten(0, 1).sum(0));
    d_normed.mul_(norm.weight);
    heads.copy_(d_normed.addcmul_(normed, d_normed.mul(normed).mean(2, true), -1).mul_(scales));
    gates.copy_(at::silu_backward(normed.mul_(norm.weight).mul(upstream), gates.to(at::kFloat)));
    upstream.copy_(open.mul_(normed));
  });
}

// ---- On a CPU

constexpr int64_t kGrain = 16384;  // The fewest elements that are worth a thread.

void cpu_gate(const Tensor& y, const Tensor& x, const Tensor& gate) {
  const auto forward = kernels::gate_kernels(dtype_of(x)).sigmoid_gate;
  const cpu::Elements ys(y), xs(x), gates(gate);
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t i, int64_t end) { forward(ys[i], xs[i], gates[i], end - i); });
}

void cpu_gate_backward(const Tensor& d_y, const Tensor& gate, const Tensor& x) {
  const auto backward = kernels::gate_kernels(dtype_of(x)).sigmoid_gate_backward;
  const cpu::Elements d_ys(d_y), xs(x), gates(gate);
  at::parallel_for(0, x.numel(), kGrain, [&](int64_t i, int64_t end) { backward(d_ys[i], gates[i], xs[i], end - i); });
}

kernels::HeadNorm head_norm(const Tensor& x, const Norm& norm) {
  const int64_t head_dim = norm.weight.numel();
  return {norm.weight.const_data_ptr(), x.size(1) / head_dim, head_dim, static_cast<float>(norm.epsilon)};
}

void cpu_norm(const Tensor& y, const Tensor& x, const Tensor& gate, const Norm& norm) {
  const auto forward = kernels::gate_kernels(dtype_of(x)).gated_norm;
  const kernels::HeadNorm settings = head_norm(x, norm);
  const cpu::Elements ys(y), xs(x), gates(gate);
  at::parallel_for(0, x.size(0), ceil_div(kGrain, x.size(1)), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) forward(ys.row(i), xs.row(i), gates.row(i), settings);
  });
}

// The weight's gradient is summed in bands of tokens and then over the bands, which no number of threads changes.
void cpu_norm_backward(const Tensor& x, const Tensor& gate, const Tensor& d_weight, const Tensor& d_y,
                       const Norm& norm) {
  constexpr int64_t kMostBands = 64;
  const auto backward = kernels::gate_kernels(dtype_of(x)).gated_norm_backward;
  const kernels::HeadNorm settings = head_norm(x, norm);
  const int64_t tokens = x.size(0);
  const int64_t bands = std::min(kMostBands, tokens);
  const Tensor sums = x.new_zeros({bands, settings.head_dim}, at::kFloat);
  const cpu::Elements xs(x), gates(gate), d_ys(d_y), of_band(sums);
  at::parallel_for(0, bands, ceil_div(kGrain * bands, x.numel()), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      for (int64_t i = tokens * band / bands; i < tokens * (band + 1) / bands; ++i) {
        backward(xs.row(i), gates.row(i), static_cast<float*>(of_band.row(band)), d_ys.row(i), settings);
      }
    }
  });
  if (d_weight.defined()) d_weight.add_(sums.sum(0));
}

// ---- On a GPU

template <bool kBackward>
void launch_gate(const Tensor& y, const Tensor& x, const Tensor& gate) {
  fused::launch(x, fused::thread_for_each(fused::packs_in(x.numel(), x)),
                fused::SigmoidGate{y.data_ptr(), x.const_data_ptr(), gate.data_ptr(), x.numel(), kBackward});
}

void fused_gate_backward(const Tensor& d_y, const Tensor& gate, const Tensor& x) { launch_gate<true>(d_y, x, gate); }

fused::GatedHeads gated_heads(const Tensor& y, const Tensor& x, const Tensor& gate, const Norm& norm) {
  return {.y = y.data_ptr(),
          .x = x.data_ptr(),
          .gate = gate.data_ptr(),
          .weight = norm.weight.const_data_ptr(),
          .tokens = x.size(0),
          .gate_stride = gate.stride(0),
          .heads = x.size(1) / norm.weight.numel(),
          .head_dim = norm.weight.numel(),
          .epsilon = static_cast<float>(norm.epsilon)};
}

void fused_norm(const Tensor& y, const Tensor& x, const Tensor& gate, const Norm& norm) {
  const fused::GatedHeads in = gated_heads(y, x, gate, norm);
  fused::launch(x, fused::thread_for_each(in.tokens * in.heads * fused::kWarp), fused::GatedNorm{in});
}

void fused_norm_backward(const Tensor& x, const Tensor& gate, const Tensor& d_weight, const Tensor& d_y,
                         const Norm& norm) {
  constexpr int kMostBlocks = 1024;  // Enough for any card, and 4 MiB of sums for heads of 128.
  const fused::GatedHeads in = gated_heads(d_y, x, gate, norm);
  fused::Grid grid = fused::thread_for_each(in.tokens * in.heads * fused::kWarp);
  grid.blocks = std::min(grid.blocks, kMostBlocks);
  const Tensor sums =
      d_weight.defined() ? d_weight.new_zeros({grid.blocks * grid.threads / fused::kWarp, in.head_dim}) : Tensor();
  fused::launch(x, grid, fused::GatedNormBackward{in, static_cast<float*>(fused::address_or_null(sums))});
  if (d_weight.defined()) d_weight.add_(sums.sum(0));
}

void check_gated_norm(const Tensor& y, const Tensor& x, const Tensor& gate, const Norm& norm) {
  SHARDFIT_ASSERT(is_matrix(x) && is_like(y, x) && is_column_slice(gate, x.scalar_type(), x.sizes()));
  SHARDFIT_ASSERT(norm.kind == NormKind::kRms && is(norm.weight, x.scalar_type(), {norm.weight.numel()}));
  SHARDFIT_ASSERT(norm.weight.numel() > 0 && x.size(1) % norm.weight.numel() == 0);
}

}  // namespace

void sigmoid_gate(const Tensor& y, const Tensor& x, const Tensor& gate) {
  const auto form = pick("sigmoid_gate", {&y, &x, &gate}, portable_gate, cpu_gate, launch_gate<false>);
  SHARDFIT_ASSERT(is_matrix(x) && is_like(y, x) && is_like(gate, x));
  if (x.numel() > 0) form(y, x, gate);
}

void sigmoid_gate_backward(const Tensor& d_y, const Tensor& gate, const Tensor& x) {
  const auto form =
      pick("sigmoid_gate_backward", {&d_y, &gate, &x}, portable_gate_backward, cpu_gate_backward, fused_gate_backward);
  SHARDFIT_ASSERT(is_matrix(x) && is_like(d_y, x) && is_like(gate, x));
  if (x.numel() > 0) form(d_y, gate, x);
}

void gated_norm(const Tensor& y, const Tensor& x, const Tensor& gate, const Norm& norm) {
  const auto form = pick("gated_norm", {&y, &x, &gate, &norm.weight}, portable_norm, cpu_norm, fused_norm);
  check_gated_norm(y, x, gate, norm);
  if (x.numel() > 0) form(y, x, gate, norm);
}

void gated_norm_backward(const Tensor& x, const Tensor& gate, const Tensor& d_weight, const Tensor& d_y,
                         const Norm& norm) {
  const auto form = pick("gated_norm_backward", {&x, &gate, &d_weight, &d_y, &norm.weight}, portable_norm_backward,
                         cpu_norm_backward, fused_norm_backward);
  check_gated_norm(d_y, x, gate, norm);
  SHARDFIT_ASSERT(!d_weight.defined() || is(d_weight, at::kFloat, norm.weight.sizes()));
  if (x.numel() > 0) form(x, gate, d_weight, d_y, norm);
}

}  // namespace shardfit::ops
