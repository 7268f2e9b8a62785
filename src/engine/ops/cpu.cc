#include "ops/cpu.h"

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#include "base/error.h"
#include "ops/kernels.h"
#include "ops/rounding_noise.h"

namespace shardfit::ops::cpu {
namespace {

using kernels::flat_kernels;
using kernels::pair_kernels;
using kernels::row_kernels;

constexpr int64_t kGrain = 16384;  // The fewest elements that are worth a thread.

// Indices into `rows` rows, checked before any is used. An undefined tensor means 0, 1, 2, ...
class RowIndices {
 public:
  RowIndices(const Tensor& indices, int64_t rows)
      : data_(indices.defined() ? indices.const_data_ptr<int32_t>() : nullptr) {
    const auto in_range = [rows](int32_t index) { return index >= 0 && index < rows; };
    SHARDFIT_ASSERT(data_ == nullptr || std::all_of(data_, data_ + indices.numel(), in_range));
  }

  int64_t operator[](int64_t i) const { return data_ != nullptr ? data_[i] : i; }

 private:
  const int32_t* data_;
};

// Calls body(first, length) on each thread's share of `count` items, each of `cost` elements.
void share_out(int64_t count, int64_t cost, c10::function_ref<void(int64_t, int64_t)> body) {
  at::parallel_for(0, count, ceil_div(kGrain, cost), [&](int64_t begin, int64_t end) { body(begin, end - begin); });
}

template <class Body>
void for_each_row(int64_t rows, int64_t width, const Body& body) {
  share_out(rows, width, [&](int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; ++row) body(row);
  });
}

// For sums over rows: calls body(row, first column, columns). A thread owns whole cache lines of columns and takes the
// rows in order, so it needs no partial sums and no lock.
template <class Body>
void for_each_row_in_order(int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kColumns = 64;
  share_out(ceil_div(width, kColumns), rows * kColumns, [&](int64_t strip, int64_t strips) {
    const int64_t column = strip * kColumns;
    for (int64_t row = 0; row < rows; ++row) body(row, column, std::min(strips * kColumns, width - column));
  });
}

void add_bias(const Tensor& x, const Tensor& bias) {
  const auto add = pair_kernels(dtype_of(x), dtype_of(x)).add;
  const Elements xs(x), biases(bias);
  const int64_t width = x.size(1);
  for_each_row(x.size(0), width, [&](int64_t row) { add(xs.row(row), biases[0], width); });
}

void bias_backward(const Tensor& d_bias, const Tensor& d_y) {
  const auto add = pair_kernels(DType::kFloat32, dtype_of(d_y)).add;
  const Elements sums(d_bias), d_ys(d_y);
  for_each_row_in_order(d_y.size(0), d_y.size(1),
                        [&](int64_t row, int64_t column, int64_t n) { add(sums[column], d_ys.row(row, column), n); });
}

kernels::RowNorm row_norm(const Norm& norm) {
  return {norm.kind, static_cast<float>(norm.epsilon), norm.weight.const_data_ptr(),
          norm.bias.defined() ? norm.bias.const_data_ptr() : nullptr};
}

void norm(const Tensor& y, const Tensor& x, const Norm& norm) {
  const auto forward = row_kernels(dtype_of(x)).norm;
  const kernels::RowNorm settings = row_norm(norm);
  const Elements ys(y), xs(x);
  const int64_t width = x.size(1);
  for_each_row(x.size(0), width, [&](int64_t row) { forward(ys.row(row), xs.row(row), width, settings); });
}

// Block by block, so that the sum for d_weight finds its rows in the cache.
void norm_backward(const Tensor& d_x, const Tensor& d_weight, const Tensor& d_bias, const Tensor& d_y, const Tensor& x,
                   const Norm& norm) {
  constexpr int64_t kBlockRows = 256;
  const auto loops = row_kernels(dtype_of(x));
  const kernels::RowNorm settings = row_norm(norm);
  const Elements d_xs(d_x), d_ys(d_y), xs(x);
  const int64_t width = x.size(1);
  std::array<kernels::Moments, kBlockRows> moments{};
  for (int64_t first = 0; first < x.size(0); first += kBlockRows) {
    const int64_t rows = std::min(kBlockRows, x.size(0) - first);
    for_each_row(rows, width, [&](int64_t i) {
      moments[i] = loops.norm_backward(d_xs.row(first + i), d_ys.row(first + i), xs.row(first + i), width, settings);
    });
    if (!d_weight.defined()) continue;
    auto* sums = d_weight.data_ptr<float>();
    for_each_row_in_order(rows, width, [&](int64_t i, int64_t column, int64_t n) {
      loops.add_normed_product(sums + column, d_ys.row(first + i, column), xs.row(first + i, column), n, moments[i]);
    });
  }
  if (d_bias.defined()) bias_backward(d_bias, d_y);
}

void rotary(const Tensor& qkv, const RotaryShape& shape, const Tensor& table, const Tensor& positions, bool inverse) {
  const auto rotate = row_kernels(dtype_of(qkv)).rotary;
  const Elements tokens(qkv);
  const RowIndices position(positions, table.size(0));
  const auto* angles = table.const_data_ptr<float>();
  const int64_t rotated = table.size(1);
  const kernels::RowRotation rotation{shape.heads, shape.head_dim, rotated / 2, shape.pairs, inverse ? -1.0F : 1.0F};
  for_each_row(qkv.size(0), shape.heads * rotated,
               [&](int64_t row) { rotate(tokens.row(row, shape.first), angles + position[row] * rotated, rotation); });
}

// What the two directions share. Each finishes a token while it is in the cache.
struct HeadWork {
  HeadWork(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table, const Tensor& positions)
      : loops(row_kernels(dtype_of(qkv))),
        tokens(qkv),
        raws(raw),
        position(positions, table.size(0)),
        angles(table.const_data_ptr<float>()),
        rotated(table.size(1)),
        head_dim(norms.query.weight.numel()),
        head_bytes(head_dim * qkv.element_size()),
        query_heads(norms.query_heads),
        heads(norms.query_heads + norms.key_heads),
        query(row_norm(norms.query)),
        key(row_norm(norms.key)) {}

  const kernels::RowNorm& norm_of(int64_t head) const { return head < query_heads ? query : key; }
  void rotate(int64_t token, float direction) const {
    loops.rotary(tokens.row(token), angles + position[token] * rotated,
                 {heads, head_dim, rotated / 2, /*adjacent=*/false, direction});
  }

  kernels::RowKernels loops;
  Elements tokens;
  Elements raws;
  RowIndices position;
  const float* angles;
  int64_t rotated;
  int64_t head_dim;
  int64_t head_bytes;
  int64_t query_heads;
  int64_t heads;
  kernels::RowNorm query;
  kernels::RowNorm key;
};

void norm_and_rotate(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table,
                     const Tensor& positions) {
  const HeadWork work(qkv, raw, norms, table, positions);
  for_each_row(raw.size(0), raw.size(1), [&](int64_t token) {
    std::memcpy(work.raws.row(token), work.tokens.row(token), work.heads * work.head_bytes);
    for (int64_t head = 0; head < work.heads; ++head) {
      const int64_t column = head * work.head_dim;
      work.loops.norm(work.tokens.row(token, column), work.raws.row(token, column), work.head_dim, work.norm_of(head));
    }
    work.rotate(token, 1);
  });
}

// The weights' gradients are summed in bands of tokens and then over the bands, which no number of threads changes.
void norm_and_rotate_backward(const Tensor& d_qkv, const Tensor& d_query_weight, const Tensor& d_key_weight,
                              const Tensor& raw, const HeadNorms& norms, const Tensor& table, const Tensor& positions) {
  constexpr int64_t kMostBands = 64;
  const HeadWork work(d_qkv, raw, norms, table, positions);
  const int64_t d = work.head_dim;
  const int64_t band_tokens = ceil_div(raw.size(0), kMostBands);
  const int64_t bands = ceil_div(raw.size(0), band_tokens);
  const bool summed = d_query_weight.defined() || d_key_weight.defined();
  std::vector<float> sums(bands * 2 * d);  // [bands, query and key, d]
  share_out(bands, band_tokens * raw.size(1), [&](int64_t first, int64_t count) {
    std::vector<char> d_y(work.head_bytes);
    for (int64_t band = first; band < first + count; ++band) {
      for (int64_t token = band * band_tokens; token < std::min((band + 1) * band_tokens, raw.size(0)); ++token) {
        work.rotate(token, -1);
        for (int64_t head = 0; head < work.heads; ++head) {
          void* d_x = work.tokens.row(token, head * d);
          const void* x = work.raws.row(token, head * d);
          std::memcpy(d_y.data(), d_x, d_y.size());
          std::memset(d_x, 0, d_y.size());
          const kernels::Moments moments = work.loops.norm_backward(d_x, d_y.data(), x, d, work.norm_of(head));
          float* sum = &sums[(2 * band + (head < work.query_heads ? 0 : 1)) * d];
          if (summed) work.loops.add_normed_product(sum, d_y.data(), x, d, moments);
        }
      }
    }
  });
  const auto add = pair_kernels(DType::kFloat32, DType::kFloat32).add;
  for (int64_t row = 0; row < 2 * bands; ++row) {
    const Tensor& d_weight = row % 2 == 0 ? d_query_weight : d_key_weight;
    if (d_weight.defined()) add(d_weight.data_ptr(), &sums[row * d], d);
  }
}

void activate(const Tensor& y, const Tensor& x, Activation f) {
  const auto forward = row_kernels(dtype_of(y)).activate;
  const Elements ys(y), xs(x);
  const int64_t width = y.size(1);
  const bool gated = x.size(1) > width;
  for_each_row(y.size(0), width, [&](int64_t row) { forward(ys.row(row), xs.row(row), width, f, gated); });
}

void activate_backward(const Tensor& x, const Tensor& d_y, Activation f) {
  const auto backward = row_kernels(dtype_of(d_y)).activate_backward;
  const Elements xs(x), d_ys(d_y);
  const int64_t width = d_y.size(1);
  const bool gated = x.size(1) > width;
  for_each_row(d_y.size(0), width, [&](int64_t row) { backward(xs.row(row), d_ys.row(row), width, f, gated); });
}

void dropout(const Tensor& to, const Tensor& from, const Dropout& mask, Into into) {
  const auto drop = row_kernels(dtype_of(to)).dropout;
  const Elements targets(to), sources(from);
  const auto* keys = mask.active() ? mask.keys.const_data_ptr<int32_t>() : nullptr;
  const DropRule rule = drop_rule(mask.active() ? mask.probability : 0);
  const int32_t site = site_index(mask.site);
  const int64_t width = to.size(1);
  for_each_row(to.size(0), width, [&](int64_t row) {
    const int32_t seed = keys != nullptr ? draw(keys[row], site) : 0;
    drop(targets.row(row), sources.row(row), width, seed, rule, into == Into::kAdd);
  });
}

void copy_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  const auto copy = pair_kernels(dtype_of(to), dtype_of(from)).convert;
  const Elements targets(to), sources(from);
  const RowIndices target(to_rows, to.size(0)), source(from_rows, from.size(0));
  const int64_t width = to.size(1);
  for_each_row(moved_rows(to_rows, from, from_rows), width,
               [&](int64_t i) { copy(targets.row(target[i]), sources.row(source[i]), width); });
}

void add_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  const auto add = pair_kernels(DType::kFloat32, dtype_of(from)).add;
  const Elements targets(to), sources(from);
  const RowIndices target(to_rows, to.size(0)), source(from_rows, from.size(0));
  for_each_row_in_order(moved_rows(to_rows, from, from_rows), to.size(1), [&](int64_t i, int64_t column, int64_t n) {
    add(targets.row(target[i], column), sources.row(source[i], column), n);
  });
}

void cross_entropy_tile(const Tensor& log_sums, const Tensor& picked, const Tensor& logits, const Tensor& labels,
                        int64_t first_id, const Tensor& rivals, const Tensor& totals) {
  const kernels::RowKernels loops = row_kernels(dtype_of(logits));
  const auto widen = pair_kernels(DType::kFloat32, dtype_of(logits)).convert;
  const Elements tile(logits), picks(picked);
  auto* sums = log_sums.data_ptr<float>();
  auto* rival = rivals.defined() ? rivals.data_ptr<float>() : nullptr;
  auto* total = totals.defined() ? totals.data_ptr<float>() : nullptr;
  const auto* ids = labels.const_data_ptr<int32_t>();
  const int64_t width = logits.size(1);
  for_each_row(logits.size(0), width, [&](int64_t row) {
    sums[row] = loops.fold_log_sum(sums[row], tile.row(row), width);
    const int64_t column = ids[row] - first_id;
    if (column >= 0 && column < width) widen(picks[row], tile.row(row, column), 1);
    if (rival == nullptr || total == nullptr) return;
    const int64_t border = std::clamp<int64_t>(column, 0, width);
    const kernels::Survey before = loops.survey(tile.row(row), border);
    const kernels::Survey after = loops.survey(tile.row(row, border), width - border);
    rival[row] = std::max({rival[row], std::nextafter(before.largest, INFINITY), after.largest});
    total[row] += before.total + after.total;
  });
}

void cross_entropy_backward(const Tensor& logits, const Tensor& log_sums, const Tensor& labels, int64_t first_id,
                            double scale, double cap, const Tensor& weights) {
  const auto backward = row_kernels(dtype_of(logits)).cross_entropy_backward;
  const Elements tile(logits);
  const auto* sums = log_sums.const_data_ptr<float>();
  const auto* weight = weights.defined() ? weights.const_data_ptr<float>() : nullptr;
  const auto* ids = labels.const_data_ptr<int32_t>();
  const int64_t width = logits.size(1);
  for_each_row(logits.size(0), width, [&](int64_t row) {
    const auto factor = static_cast<float>(weight == nullptr ? scale : scale * weight[row]);
    backward(tile.row(row), width, sums[row], ids[row] - first_id, factor, static_cast<float>(cap));
  });
}

void soft_cap(const Tensor& x, double cap) {
  const auto apply = row_kernels(dtype_of(x)).soft_cap;
  const Elements xs(x);
  share_out(x.numel(), 1, [&](int64_t first, int64_t n) { apply(xs[first], n, static_cast<float>(cap)); });
}

void convert(const Tensor& to, const Tensor& from) {
  const auto copy = pair_kernels(dtype_of(to), dtype_of(from)).convert;
  const Elements targets(to), sources(from);
  share_out(to.numel(), 1, [&](int64_t first, int64_t n) { copy(targets[first], sources[first], n); });
}

void accumulate(const Tensor& to, const Tensor& from, std::uint64_t seed, int64_t first_index) {
  const Elements sums(to), terms(from);
  if (to.scalar_type() == at::kFloat) {
    const auto add = pair_kernels(DType::kFloat32, DType::kFloat32).add;
    share_out(to.numel(), 1, [&](int64_t first, int64_t n) { add(sums[first], terms[first], n); });
    return;
  }
  const auto add = flat_kernels(DType::kFloat32).add_stochastically;
  share_out(to.numel(), 1, [&](int64_t first, int64_t count) {
    for_each_noise_run(seed, first_index + first, count, [&](int64_t offset, int64_t n, std::uint32_t counter) {
      add(sums[first + offset], terms[first + offset], n, counter);
    });
  });
}

void add_squares(const Tensor& total, const Tensor& x) {
  const auto sum = flat_kernels(dtype_of(x)).sum_squares;
  const Elements xs(x);
  *total.data_ptr<double>() += at::parallel_reduce(
      0, x.numel(), kGrain, 0.0, [&](int64_t begin, int64_t end, double) { return sum(xs[begin], end - begin); },
      std::plus());
}

void adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
           const AdamStep& step) {
  const kernels::AdamFactors factors = factors_of(step);
  const auto update = flat_kernels(dtype_of(gradient)).adamw;
  auto* w = weights.data_ptr<float>();
  auto* m = first_moment.data_ptr<float>();
  auto* v = second_moment.data_ptr<float>();
  const Elements g(gradient);
  share_out(weights.numel(), 1,
            [&](int64_t first, int64_t n) { update(w + first, m + first, v + first, g[first], n, factors); });
}

}  // namespace

const Form kForm{
    .matmul = matmul,
    .add_bias = add_bias,
    .bias_backward = bias_backward,
    .norm = norm,
    .norm_backward = norm_backward,
    .rotary = rotary,
    .norm_and_rotate = norm_and_rotate,
    .norm_and_rotate_backward = norm_and_rotate_backward,
    .activate = activate,
    .activate_backward = activate_backward,
    .dropout = dropout,
    .attention = attention,
    .attention_backward = attention_backward,
    .copy_rows = copy_rows,
    .add_rows = add_rows,
    .cross_entropy_tile = cross_entropy_tile,
    .cross_entropy_backward = cross_entropy_backward,
    .soft_cap = soft_cap,
    .convert = convert,
    .accumulate = accumulate,
    .add_squares = add_squares,
    .adamw = adamw,
};

}  // namespace shardfit::ops::cpu
