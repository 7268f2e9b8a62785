// All three forms of ops/sinks.h.
#include "ops/sinks.h"

#include <ATen/Parallel.h>

#include "base/error.h"
#include "device/tiered_array.h"
#include "ops/cpu.h"
#include "ops/dispatch.h"
#include "ops/expert_kernels.h"
#include "ops/fused_launch.h"
#include "ops/portable.h"

namespace shardfit::ops {
namespace {

void check_heads(const Tensor& out, const Tensor& log_sums, const Tensor& sinks) {
  SHARDFIT_ASSERT(is_matrix(out) && is(sinks, out.scalar_type(), {sinks.numel()}) && out.size(1) % sinks.numel() == 0);
  SHARDFIT_ASSERT(is(log_sums, at::kFloat, {sinks.numel(), out.size(0)}));
}

// ---- Portable

std::vector<Range> token_slices(const Tensor& out) {
  return chunks_of({0, out.size(0)}, std::max<int64_t>(1, kPortableSliceElements / out.size(1)));
}

void add_portably(const Tensor& out, const Tensor& log_sums, const Tensor& sinks) {
  const Tensor wide = sinks.to(at::kFloat);
  for (const Range tokens : token_slices(out)) {
    const Tensor sums = slice(log_sums.t(), tokens);
    slice(out, tokens).view({tokens.size(), sinks.numel(), -1}).mul_(sums.sub(wide).sigmoid_().unsqueeze(2));
    sums.copy_(sums.logaddexp(wide));
  }
}

void take_back_portably(const Tensor& d_sinks, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                        const Tensor& sinks) {
  for (const Range tokens : token_slices(out)) {
    const Tensor products = slice(out, tokens).to(at::kFloat).mul(slice(d_out, tokens));
    const Tensor dots = products.view({tokens.size(), sinks.numel(), -1}).sum(2);
    d_sinks.sub_(dots.mul_(sinks.sub(slice(log_sums.t(), tokens)).exp_()).sum(0));
  }
}

// ---- The CPU's. A thread takes whole heads: body(head, its sink, its log sums).

template <class Body>
void for_each_head(const Tensor& log_sums, const Tensor& sinks, const Body& body) {
  const Tensor wide = sinks.to(at::kFloat);
  const auto* values = wide.const_data_ptr<float>();
  auto* sums = log_sums.data_ptr<float>();
  at::parallel_for(0, sinks.numel(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) body(head, values[head], sums + head * log_sums.size(1));
  });
}

void add_on_cpu(const Tensor& out, const Tensor& log_sums, const Tensor& sinks) {
  const auto scale = kernels::expert_kernels(dtype_of(out)).scale;
  const cpu::Elements outs(out);
  const int64_t tokens = out.size(0);
  const int64_t width = out.size(1) / sinks.numel();
  for_each_head(log_sums, sinks, [&](int64_t head, float sink, float* sums) {
    for (int64_t token = 0; token < tokens; ++token) {
      scale(outs.row(token, head * width), width, 1 / (1 + std::exp(sink - sums[token])));
      sums[token] = fused::with_sink(sums[token], sink);
    }
  });
}

void take_back_on_cpu(const Tensor& d_sinks, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                      const Tensor& sinks) {
  const auto dot = kernels::expert_kernels(dtype_of(out)).dot;
  const cpu::Elements outs(out), d_outs(d_out);
  const int64_t tokens = out.size(0);
  const int64_t width = out.size(1) / sinks.numel();
  auto* gradients = d_sinks.data_ptr<float>();
  for_each_head(log_sums, sinks, [&](int64_t head, float sink, const float* sums) {
    double total = 0;
    for (int64_t token = 0; token < tokens; ++token) {
      total +=
          std::exp(sink - sums[token]) * dot(outs.row(token, head * width), d_outs.row(token, head * width), width);
    }
    gradients[head] -= static_cast<float>(total);
  });
}

// ---- Fused

fused::SinkHeads heads_of(const Tensor& out, const Tensor& log_sums, const Tensor& sinks) {
  return {.out = out.data_ptr(),
          .log_sums = log_sums.data_ptr<float>(),
          .sinks = sinks.const_data_ptr(),
          .tokens = out.size(0),
          .heads = static_cast<int>(sinks.numel()),
          .head_dim = static_cast<int>(out.size(1) / sinks.numel())};
}

void add_fused(const Tensor& out, const Tensor& log_sums, const Tensor& sinks) {
  fused::launch(out, fused::thread_for_each(log_sums.numel()), fused::AddSinks{heads_of(out, log_sums, sinks)});
}

void take_back_fused(const Tensor& d_sinks, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                     const Tensor& sinks) {
  const Tensor terms = log_sums.new_empty(log_sums.sizes());
  fused::launch(out, fused::thread_for_each(terms.numel()),
                fused::SinkTerms{heads_of(out, log_sums, sinks), d_out.const_data_ptr(), terms.data_ptr<float>()});
  d_sinks.add_(terms.sum(1));
}

}  // namespace

void add_sinks(const Tensor& out, const Tensor& log_sums, const Tensor& sinks) {
  const auto run = pick("add_sinks", {&out, &log_sums, &sinks}, add_portably, add_on_cpu, add_fused);
  check_heads(out, log_sums, sinks);
  if (out.numel() > 0) run(out, log_sums, sinks);
}

void sinks_backward(const Tensor& d_sinks, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                    const Tensor& sinks) {
  const auto run = pick("sinks_backward", {&d_sinks, &d_out, &out, &log_sums, &sinks}, take_back_portably,
                        take_back_on_cpu, take_back_fused);
  check_heads(out, log_sums, sinks);
  SHARDFIT_ASSERT(is_like(d_out, out) && is(d_sinks, at::kFloat, sinks.sizes()));
  if (out.numel() > 0) run(d_sinks, d_out, out, log_sums, sinks);
}

}  // namespace shardfit::ops
