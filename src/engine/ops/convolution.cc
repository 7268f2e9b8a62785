#include "ops/convolution.h"

#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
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

constexpr int64_t kEarlier = kConvolutionTaps - 1;  // The tokens before its own that a token meets.

// fp32 [kConvolutionTaps,C]. The taps that the weight lacks are 0.
Tensor taps_of(const Tensor& weight) {
  Tensor taps = weight.new_zeros({kConvolutionTaps, weight.size(0)}, at::kFloat);
  taps.slice(0, -weight.size(1)).copy_(weight.t());
  return taps;
}

void add_taps(const Tensor& d_weight, const Tensor& d_taps) { d_weight.add_(d_taps.slice(0, -d_weight.size(1)).t()); }

// ---- Portable

// Calls body(take, columns) for some channels of one row at a time. take(matrix) is that part of a [T,C], and
// columns(matrix) those channels of any number of rows.
template <class Body>
void for_each_block(const PackedRows& rows, int64_t channels, const Body& body) {
  for (std::size_t row = 0; row + 1 < rows.bounds.size(); ++row) {
    const int64_t begin = rows.bounds[row], end = rows.bounds[row + 1];
    const int64_t step = std::max<int64_t>(1, kPortableSliceElements / (end - begin + kEarlier));
    for (int64_t first = 0; first < channels; first += step) {
      const auto columns = [&](const Tensor& matrix) { return matrix.slice(1, first, first + step); };
      body([&](const Tensor& matrix) { return columns(matrix.slice(0, begin, end)); }, columns);
    }
  }
}

// In fp32, after zeros.
Tensor padded(const Tensor& x) {
  Tensor all = x.new_zeros({kEarlier + x.size(0), x.size(1)}, at::kFloat);
  all.slice(0, kEarlier).copy_(x);
  return all;
}

Tensor met_by(int64_t tap, const Tensor& padded) { return padded.narrow(0, tap, padded.size(0) - kEarlier); }

Tensor weighed(const Tensor& padded, const Tensor& taps) {
  Tensor sums = met_by(0, padded).mul(taps[0]);
  for (int64_t tap = 1; tap < kConvolutionTaps; ++tap) sums.addcmul_(met_by(tap, padded), taps[tap]);
  return sums;
}

void portable_forward(const Tensor& y, const Tensor& x, const Tensor& weight, const PackedRows& rows,
                      const Tensor& history) {
  const Tensor taps = taps_of(weight);
  for_each_block(rows, x.size(1), [&](const auto& take, const auto& columns) {
    const Tensor inputs = padded(take(x));
    if (history.defined()) inputs.slice(0, 0, kEarlier).copy_(columns(history));
    take(y).copy_(at::silu(weighed(inputs, columns(taps))));
  });
}

void portable_backward(const Tensor& x, const Tensor& d_weight, const Tensor& d_y, const Tensor& weight,
                       const PackedRows& rows) {
  const Tensor taps = taps_of(weight);
  const Tensor d_taps = taps.new_zeros(taps.sizes());
  for_each_block(rows, x.size(1), [&](const auto& take, const auto& columns) {
    const Tensor inputs = padded(take(x));
    const Tensor d_sums = at::silu_backward(take(d_y).to(at::kFloat), weighed(inputs, columns(taps)));
    const Tensor d_inputs = inputs.new_zeros(inputs.sizes());
    for (int64_t tap = 0; tap < kConvolutionTaps; ++tap) {
      if (d_weight.defined()) columns(d_taps)[tap].add_(d_sums.mul(met_by(tap, inputs)).sum(0));
      met_by(tap, d_inputs).addcmul_(d_sums, columns(taps)[tap]);
    }
    take(x).copy_(d_inputs.slice(0, kEarlier));
  });
  if (d_weight.defined()) add_taps(d_weight, d_taps);
}

// ---- On a CPU

constexpr int64_t kGrain = 16384;  // The fewest elements that are worth a thread.

void cpu_forward(const Tensor& y, const Tensor& x, const Tensor& weight, const PackedRows& rows,
                 const Tensor& history) {
  const auto convolve = kernels::gate_kernels(dtype_of(x)).convolve;
  const int64_t channels = x.size(1);
  const Tensor taps = taps_of(weight);
  const Tensor before = history.defined() ? history : x.new_zeros({kEarlier, channels});
  const kernels::Rows<const float> tap_rows{taps.const_data_ptr<float>(), channels};
  const cpu::Elements ys(y), xs(x), earlier(before);
  at::parallel_for(0, x.size(0), ceil_div(kGrain, channels), [&](int64_t begin, int64_t end) {
    const int32_t* row_end = &*std::ranges::upper_bound(rows.bounds, begin);
    for (int64_t token = begin; token < end; ++token) {
      if (token == *row_end) ++row_end;
      kernels::Window window{};
      for (int64_t tap = 0; tap < kConvolutionTaps; ++tap) {
        const int64_t in_history = token - row_end[-1] + tap;
        window[tap] = in_history < kEarlier ? earlier.row(in_history) : xs.row(token - kEarlier + tap);
      }
      convolve(ys.row(token), window, tap_rows, channels, /*activate=*/true);
    }
  });
}

// A thread owns some channels and takes the tokens in order. It overwrites a token once the last that meets it is done.
void cpu_backward(const Tensor& x, const Tensor& d_weight, const Tensor& d_y, const Tensor& weight,
                  const PackedRows& rows) {
  constexpr int64_t kColumns = 64;  // Whole cache lines.
  const kernels::GateKernels loops = kernels::gate_kernels(dtype_of(x));
  const int64_t channels = x.size(1);
  const Tensor taps = taps_of(weight);
  const Tensor d_taps = taps.new_zeros(taps.sizes());
  const Tensor zeros = x.new_zeros({channels});
  const cpu::Elements xs(x), d_ys(d_y), nothing(zeros);
  const int64_t grain = ceil_div(kGrain, kColumns * x.size(0));
  at::parallel_for(0, ceil_div(channels, kColumns), grain, [&](int64_t strip, int64_t end_strip) {
    const int64_t column = strip * kColumns;
    const int64_t n = std::min(end_strip * kColumns, channels) - column;
    const kernels::Rows<const float> tap_rows{taps.const_data_ptr<float>() + column, channels};
    float* sums = d_weight.defined() ? d_taps.data_ptr<float>() + column : nullptr;
    for (std::size_t row = 0; row + 1 < rows.bounds.size(); ++row) {
      const int64_t begin = rows.bounds[row], end = rows.bounds[row + 1];
      const auto window = [&](const cpu::Elements& matrix, int64_t token, int64_t step) {
        kernels::Window met{};
        for (const void*& each : met) {
          each = token >= begin && token < end ? matrix.row(token, column) : nothing[0];
          token += step;
        }
        return met;
      };
      for (int64_t token = begin; token < end + kEarlier; ++token) {
        const int64_t oldest = token - kEarlier;
        if (token < end) loops.convolve_slopes(d_ys.row(token, column), sums, window(xs, oldest, 1), tap_rows, n);
        if (oldest >= begin) loops.convolve(xs.row(oldest, column), window(d_ys, token, -1), tap_rows, n, false);
      }
    }
  });
  if (d_weight.defined()) add_taps(d_weight, d_taps);
}

// ---- On a GPU

static_assert(fused::kWindowTokens == kConvolutionTaps);

// A thread slides along a run of tokens. There are at most 128 runs, which bounds the partial sums of the backward.
fused::Sliding sliding_over(const Tensor& from, const Tensor& weight, const PackedRows& rows) {
  constexpr int64_t kMostRuns = 128;
  constexpr int64_t kShortestRun = 16;
  return {.from = from.const_data_ptr(),
          .weight = weight.const_data_ptr(),
          .stride = from.stride(0),
          .channels = from.size(1),
          .run = std::max(kShortestRun, ceil_div(from.size(0), kMostRuns)),
          .rows = device_rows(rows),
          .taps = static_cast<int>(weight.size(1))};
}

int64_t runs_of(const fused::Sliding& in) { return ceil_div(in.rows.tokens, in.run); }

fused::Grid grid_of(const fused::Sliding& in) {
  return fused::thread_for_each(runs_of(in) * ceil_div(in.channels, fused::kFlatPack));
}

void fused_forward(const Tensor& y, const Tensor& x, const Tensor& weight, const PackedRows& rows,
                   const Tensor& history) {
  fused::Sliding in = sliding_over(x, weight, rows);
  in.history = fused::address_or_null(history);
  fused::launch(x, grid_of(in), fused::Convolve{in, y.data_ptr(), y.stride(0)});
}

void fused_backward(const Tensor& x, const Tensor& d_weight, const Tensor& d_y, const Tensor& weight,
                    const PackedRows& rows) {
  const fused::Sliding in = sliding_over(x, weight, rows);
  const Tensor sums = d_weight.defined() ? d_weight.new_empty({runs_of(in), kConvolutionTaps, in.channels}) : Tensor();
  fused::launch(x, grid_of(in),
                fused::ConvolveSlopes{in, d_y.data_ptr(), static_cast<float*>(fused::address_or_null(sums))});
  if (d_weight.defined()) add_taps(d_weight, sums.sum(0));
  fused::Sliding back = sliding_over(d_y, weight, rows);
  back.backward = true;
  fused::launch(x, grid_of(back), fused::Convolve{back, x.data_ptr(), x.stride(0)});
}

void check(const Tensor& y, const Tensor& x, const Tensor& weight, const PackedRows& rows) {
  SHARDFIT_ASSERT(is_matrix(y) && is_column_slice(x, y.scalar_type(), y.sizes()));
  SHARDFIT_ASSERT(is_matrix(weight) && has_type(weight, {y.scalar_type()}) && weight.size(0) == y.size(1));
  SHARDFIT_ASSERT(weight.size(1) > 0 && weight.size(1) <= kConvolutionTaps);
  SHARDFIT_ASSERT(y.size(0) == 0 || are_separate_rows(rows, y.size(0)));
}

}  // namespace

void convolve(const Tensor& y, const Tensor& x, const Tensor& weight, const PackedRows& rows, const Tensor& history) {
  const auto form =
      pick("convolve", {&y, &x, &weight, &rows.device_bounds, &history}, portable_forward, cpu_forward, fused_forward);
  check(y, x, weight, rows);
  if (y.numel() == 0) return;
  SHARDFIT_ASSERT(!history.defined() ||
                  (is(history, y.scalar_type(), {kEarlier, y.size(1)}) && rows.bounds.size() == 2));
  form(y, x, weight, rows, history);
  if (history.defined()) history.copy_(at::cat({history, x.slice(0, -kEarlier)}).slice(0, -kEarlier));
}

void convolve_backward(const Tensor& x, const Tensor& d_weight, const Tensor& d_y, const Tensor& weight,
                       const PackedRows& rows) {
  const auto form = pick("convolve_backward", {&x, &d_weight, &d_y, &weight, &rows.device_bounds}, portable_backward,
                         cpu_backward, fused_backward);
  check(d_y, x, weight, rows);
  SHARDFIT_ASSERT(!d_weight.defined() || is(d_weight, at::kFloat, weight.sizes()));
  if (x.numel() > 0) form(x, d_weight, d_y, weight, rows);
}

}  // namespace shardfit::ops
