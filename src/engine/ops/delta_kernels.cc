// The delta rule on fp32 tiles that stay in the cache. The letters are those of ops/delta_rule.h.
//
// The value heads of a key head go through each chunk together, and share Q K', K K' and the products for dQ and dK.
// Triangles are multiplied and solved a strip of rows at a time, which skips their zeros.
#include "ops/delta_kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/delta_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kTriangleStrip = 6;  // The rows that TileKernels::multiply holds in registers.

// Less would change no sum, and would become denormal, and so slow, in the products that follow.
constexpr float kLeastDecay = 4e-18F;
constexpr float kLeastState = 1e-30F;

// Rows of whole vectors. Beyond dk or dv columns they hold zeros; beyond a chunk's tokens, anything.
struct Tile {
  float* data = nullptr;  // Null for a state of zeros.
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Tile from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  Rows<float> rows() const { return {data, stride}; }
  Rows<const float> read() const { return {data, stride}; }
  Strided plain() const { return {data, stride, 1}; }
  Strided turned() const { return {data, 1, stride}; }
};

using PerToken = std::array<float, kDeltaChunk>;

// to = from * factor + addend * addend_factor
HWY_INLINE void combine(float* to, const float* from, float factor, const float* addend, float addend_factor,
                        int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) {
    store_whole(hn::MulAdd(load_whole(from + i), splat(factor), hn::Mul(load_whole(addend + i), splat(addend_factor))),
                to + i);
  }
}

HWY_INLINE void scale(float* to, const float* from, float factor, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) store_whole(hn::Mul(load_whole(from + i), splat(factor)), to + i);
}

HWY_INLINE Floats unless_below(Floats x, float least) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(x), splat(least)), x);
}

// The lanes of a vector at `column` that lie before column `end`.
HWY_INLINE Floats before(Floats x, int64_t column, int64_t end) {
  return hn::IfThenElseZero(hn::FirstN(FloatTag(), std::clamp<int64_t>(end - column, 0, kLanes)), x);
}

// How far a triangle's row is filled in: to the end of its strip's diagonal block.
int64_t filled(int64_t row) { return std::min(round_up(row + 1, kTriangleStrip), kDeltaChunk); }

class Head {
 public:
  Head(const DeltaHead& head, float* workspace)
      : x_(head),
        loops_(head.tiles),
        dk_(head.shape.key_dim),
        dv_(head.shape.value_dim),
        sharers_(head.shape.sharers()),
        history_(workspace + cpu_delta_tiles(head.shape)) {
    const auto take = [&](int64_t rows, int64_t columns) {
      const int64_t stride = delta_tile_stride(columns);
      return Tile{std::exchange(workspace, workspace + rows * stride), stride};
    };
    for (Tile* tile : {&q_, &k_, &d_q_, &d_k_, &through_state_}) *tile = take(kDeltaChunk, dk_);
    for (Tile* tile : {&w_, &u_, &out_, &v_}) *tile = take(kDeltaChunk, dv_);
    for (Tile* tile : {&qk_, &kk_, &decay_, &system_, &scores_, &a_, &b_, &a_sum_, &b_sum_}) {
      *tile = take(kDeltaChunk, kDeltaChunk);
    }
    gate_ = take(kDeltaChunk, 1);
    turned_ = take(std::max(dk_, dv_), kDeltaChunk);
    state_turned_ = take(dv_, dk_);
    states_ = take(sharers_ * dk_, dv_);
    SHARDFIT_ASSERT(workspace <= history_);
  }

  void forward(float* carried) {
    const auto rows_of = [&](int64_t sharer) { return carried + value_head(sharer) * dk_ * dv_; };
    const TileKernels floats = tile_kernels(DType::kFloat32);
    for (int64_t sharer = 0; carried != nullptr && sharer < sharers_; ++sharer) {
      floats.widen(own_state(sharer).rows(), {rows_of(sharer), dv_}, dk_, dv_, 1);
    }
    for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
      open(chunk, /*with_queries=*/true);
      for (int64_t sharer = 0; sharer < sharers_; ++sharer) {
        const Tile state = chunk > 0 || carried != nullptr ? own_state(sharer) : Tile();
        open_head(sharer);
        find_writes(w_, state);
        write_output(state);
        if (chunk + 1 < chunks() || carried != nullptr) advance(own_state(sharer), state, w_);
      }
    }
    for (int64_t sharer = 0; carried != nullptr && sharer < sharers_; ++sharer) {
      floats.narrow({rows_of(sharer), dv_}, own_state(sharer).read(), dk_, dv_, 1);
    }
  }

  void backward(float* sums) {
    for (int64_t chunk = 0; chunk + 1 < chunks(); ++chunk) {
      open(chunk, /*with_queries=*/false);
      for (int64_t sharer = 0; sharer < sharers_; ++sharer) {
        open_head(sharer);
        find_writes(kept_writes(chunk, sharer), kept_state(chunk, sharer));
        advance(kept_state(chunk + 1, sharer), kept_state(chunk, sharer), kept_writes(chunk, sharer));
      }
    }
    for (int64_t chunk = chunks() - 1; chunk >= 0; --chunk) {
      const bool last = chunk + 1 == chunks();
      open(chunk, /*with_queries=*/true);
      for (const Tile tile : {d_q_, d_k_, a_sum_, b_sum_}) std::fill(tile[0], tile[n_], 0.0F);
      for (int64_t sharer = 0; sharer < sharers_; ++sharer) {
        const Tile w = kept_writes(chunk, sharer), state = kept_state(chunk, sharer);
        const Tile d_next = last ? Tile() : own_state(sharer);
        open_head(sharer);
        if (last) find_writes(w, state);
        values_backward(w, d_next);
        triangles_backward();
        states_backward(own_state(sharer), state, d_next);
        decays_backward(sums);
      }
      keys_backward();
    }
  }

 private:
  // ---- Places

  int64_t chunks() const { return ceil_div(x_.tokens, kDeltaChunk); }
  int64_t value_head(int64_t sharer) const { return x_.key_head * sharers_ + sharer; }
  Tile own_state(int64_t sharer) const { return states_.from(sharer * dk_); }  // In the backward, its gradient.

  Tile kept_writes(int64_t chunk, int64_t sharer) const {
    return Tile{history_, w_.stride}.from((chunk * sharers_ + sharer) * (kDeltaChunk + dk_));
  }
  Tile kept_state(int64_t chunk, int64_t sharer) const {
    return chunk == 0 ? Tile() : kept_writes(chunk, sharer).from(kDeltaChunk);
  }

  int64_t query_column() const { return x_.key_head * dk_; }
  int64_t key_column() const { return x_.shape.keys_width() + query_column(); }
  int64_t value_column() const { return 2 * x_.shape.keys_width() + head_ * dv_; }
  int64_t a_column() const { return x_.shape.value_heads + head_; }

  void* address(Rows<void> matrix, int64_t column) const {
    return static_cast<char*>(matrix.data) + (first_ * matrix.stride + column) * x_.element_size;
  }
  void read(Tile to, Rows<void> from, int64_t column, int64_t width) const {
    loops_.widen(to.rows(), {address(from, column), from.stride}, n_, width, 1);
  }
  void write(Rows<void> to, int64_t column, Tile from, int64_t width) const {
    loops_.narrow({address(to, column), to.stride}, from.read(), n_, width, 1);
  }
  float of_head(const void* weights) const {
    loops_.widen(gate_.rows(), {static_cast<const char*>(weights) + head_ * x_.element_size, 0}, 1, 1, 1);
    return *gate_[0];
  }

  // ---- Products with a triangle

  template <class Body>
  HWY_INLINE void for_each_strip(const Body& body) const {  // body(its first row, its rows)
    for (int64_t row = 0; row < n_; row += kTriangleStrip) body(row, std::min(kTriangleStrip, n_ - row));
  }

  // to = left turned_, as far as filled().
  void lower_product(Tile to, Tile left, int64_t depth) const {
    for_each_strip([&](int64_t row, int64_t rows) HWY_ATTR {
      loops_.multiply(to.from(row).rows(), left.from(row).plain(), turned_.read(), rows, depth, row + rows, false);
    });
  }

  // to (+)= lower right
  void times(Tile to, Tile lower, Tile right, int64_t width, bool add) const {
    for_each_strip([&](int64_t row, int64_t rows) HWY_ATTR {
      loops_.multiply(to.from(row).rows(), lower.from(row).plain(), right.read(), rows, row + rows, width, add);
    });
  }

  // to (+)= lower' right
  void turned_times(Tile to, Tile lower, Tile right, int64_t width, bool add) const {
    for_each_strip([&](int64_t row, int64_t rows) HWY_ATTR {
      loops_.multiply(to.from(row).rows(), lower.from(row, row).turned(), right.from(row).read(), rows, n_ - row, width,
                      add);
    });
  }

  // x = (I + N beta)^-1 x
  void solve(Tile x) const {
    for_each_strip([&](int64_t row, int64_t rows) HWY_ATTR {
      loops_.multiply(x.from(row).rows(), system_.from(row).plain(), x.read(), rows, row, dv_, true);
      for (int64_t i = row + 1; i < row + rows; ++i) {
        loops_.multiply(x.from(i).rows(), system_.from(i, row).plain(), x.from(row).read(), 1, i - row, dv_, true);
      }
    });
  }

  // x = (I + N beta)'^-1 x
  void solve_turned(Tile x) const {
    for (int64_t row = (n_ - 1) / kTriangleStrip * kTriangleStrip; row >= 0; row -= kTriangleStrip) {
      const int64_t end = std::min(row + kTriangleStrip, n_);
      loops_.multiply(x.from(row).rows(), system_.from(end, row).turned(), x.from(end).read(), end - row, n_ - end, dv_,
                      true);
      for (int64_t i = end - 2; i >= row; --i) {
        loops_.multiply(x.from(i).rows(), system_.from(i + 1, i).turned(), x.from(i + 1).read(), 1, end - i - 1, dv_,
                        true);
      }
    }
  }

  // ---- The forward

  void read_unit_rows(Tile to, PerToken& scales, int64_t column, float inverse_square) const {
    read(to, x_.qkv, column, dk_);
    for (int64_t i = 0; i < n_; ++i) {
      scales[i] = 1 / std::sqrt((loops_.dot(to[i], to[i], dk_) + 1e-6F) * inverse_square);
    }
    loops_.scale_rows(to.rows(), scales.data(), n_, dk_);
  }

  void open(int64_t chunk, bool with_queries) {
    first_ = chunk * kDeltaChunk;
    n_ = std::min(kDeltaChunk, x_.tokens - first_);
    read_unit_rows(k_, k_scales_, key_column(), 1);
    loops_.transpose(turned_.rows(), k_.read(), n_, dk_);
    lower_product(kk_, k_, dk_);
    if (!with_queries) return;
    read_unit_rows(q_, q_scales_, query_column(), static_cast<float>(dk_));
    lower_product(qk_, q_, dk_);
  }

  // Each row of D is the one above it times the token's own decay. So there is one exp for each token, and no
  // difference of large sums.
  void open_head(int64_t sharer) {
    head_ = value_head(sharer);
    const float rate = std::exp(of_head(x_.log_rates));
    const float bias = of_head(x_.biases);
    read(gate_, x_.gates, head_, 1);
    for (int64_t i = 0; i < n_; ++i) beta_[i] = 1 / (1 + std::exp(-*gate_[i]));
    read(gate_, x_.gates, a_column(), 1);
    float so_far = 1;
    for (int64_t i = 0; i < n_; ++i) {
      const float shifted = *gate_[i] + bias;
      const float small = std::exp(-std::abs(shifted));
      g_[i] = -rate * (std::max(shifted, 0.0F) + std::log1p(small));
      g_slope_[i] = -rate * (shifted < 0 ? small : 1) / (1 + small);
      const float own = g_[i] < -40 ? 0 : std::exp(g_[i]);
      so_far = so_far * own < kLeastDecay ? 0 : so_far * own;
      e_[i] = so_far;
      for (int64_t j = 0; j < filled(i); j += kLanes) {
        const Floats above = i > 0 ? load_whole(decay_[i - 1] + j) : splat(0);
        const Floats strict = before(unless_below(hn::Mul(above, splat(own)), kLeastDecay), j, i);
        const Floats decay = hn::Add(strict, hn::Sub(before(splat(1), j, i + 1), before(splat(1), j, i)));
        const Floats overlaps = hn::Mul(load_whole(kk_[i] + j), strict);
        store_whole(decay, decay_[i] + j);
        store_whole(before(hn::Neg(hn::Mul(overlaps, load_whole(&beta_[j]))), j, i), system_[i] + j);
        store_whole(before(hn::Mul(load_whole(qk_[i] + j), decay), j, i + 1), scores_[i] + j);
      }
    }
  }

  const float* f() const { return decay_[n_ - 1]; }

  void scale_rows(Tile to, Tile from, const float* factors) const {
    for (int64_t i = 0; i < n_; ++i) scale(to[i], from[i], factors[i], dv_);
  }

  void find_writes(Tile w, Tile state) const {
    read(w, x_.qkv, value_column(), dv_);
    if (state.data != nullptr) {
      loops_.multiply(v_.rows(), k_.plain(), state.read(), n_, dk_, dv_, false);
      for (int64_t i = 0; i < n_; ++i) combine(w[i], w[i], 1, v_[i], -e_[i], dv_);
    }
    solve(w);
  }

  void write_output(Tile state) const {
    if (state.data != nullptr) {
      loops_.multiply(out_.rows(), q_.plain(), state.read(), n_, dk_, dv_, false);
      scale_rows(out_, out_, e_.data());
    }
    scale_rows(u_, w_, beta_.data());
    times(out_, scores_, u_, dv_, state.data != nullptr);
    write(x_.out, head_ * dv_, out_, dv_);
  }

  // to = e_n from + left' right
  void decay_and_add(Tile to, Tile from, Tile left, Tile right) const {
    const Floats decay = splat(e_[n_ - 1]);
    for (int64_t i = 0; from.data != nullptr && i < dk_; ++i) {
      for (int64_t j = 0; j < dv_; j += kLanes) {
        store_whole(unless_below(hn::Mul(load_whole(from[i] + j), decay), kLeastState), to[i] + j);
      }
    }
    loops_.multiply(to.rows(), left.turned(), right.read(), dk_, n_, dv_, from.data != nullptr);
  }

  void advance(Tile next, Tile state, Tile w) const {
    for (int64_t i = 0; i < n_; ++i) scale(u_[i], w[i], f()[i] * beta_[i], dv_);
    decay_and_add(next, state, k_, u_);
  }

  // ---- The backward

  // Leaves dO in out_, dV in v_ and U in u_.
  void values_backward(Tile w, Tile d_next) const {
    read(out_, x_.out, head_ * dv_, dv_);
    if (d_next.data != nullptr) {
      loops_.multiply(v_.rows(), k_.plain(), d_next.read(), n_, dk_, dv_, false);
      scale_rows(v_, v_, f());
    }
    turned_times(v_, scores_, out_, dv_, d_next.data != nullptr);
    scale_rows(v_, v_, beta_.data());
    solve_turned(v_);
    write(x_.qkv, value_column(), v_, dv_);
    for (int64_t i = 0; i < n_; ++i) *gate_[i] = (1 - beta_[i]) * loops_.dot(v_[i], w[i], dv_);
    write(x_.gates, head_, gate_, 1);
    scale_rows(u_, w, beta_.data());
  }

  // Adds A and B to their sums over the heads, and starts dg.
  void triangles_backward() {
    loops_.transpose(turned_.rows(), u_.read(), n_, dv_);
    lower_product(a_, out_, dv_);
    lower_product(b_, v_, dv_);
    PerToken columns{};  // Summed from the last row up.
    for (int64_t i = n_ - 1; i >= 0; --i) {
      Floats spanning = splat(0);
      for (int64_t j = 0; j <= i; j += kLanes) {
        const Floats decay = load_whole(decay_[i] + j);
        const Floats a = before(hn::Mul(load_whole(a_[i] + j), decay), j, i + 1);
        const Floats b = before(hn::Neg(hn::Mul(load_whole(b_[i] + j), decay)), j, i);
        store_whole(hn::Add(a, load_whole(a_sum_[i] + j)), a_sum_[i] + j);
        store_whole(hn::Add(b, load_whole(b_sum_[i] + j)), b_sum_[i] + j);
        const Floats terms = hn::MulAdd(a, load_whole(qk_[i] + j), hn::Mul(b, load_whole(kk_[i] + j)));
        const Floats sums = before(hn::Add(terms, load_whole(&columns[j])), j, i);
        store_whole(sums, &columns[j]);
        spanning = hn::Add(spanning, sums);
      }
      d_g_[i] = sum_of(spanning);
    }
  }

  // d_x += left state_turned_, and dots += the rows of that times those of x.
  void add_through_state(Tile d_x, PerToken& dots, Tile left, Tile x) const {
    loops_.multiply(through_state_.rows(), left.plain(), state_turned_.read(), n_, dv_, dk_, false);
    for (int64_t i = 0; i < n_; ++i) {
      dots[i] += loops_.dot(through_state_[i], x[i], dk_);
      combine(d_x[i], d_x[i], 1, through_state_[i], 1, dk_);
    }
  }

  // All that passes through the states on either side. d_state may be d_next.
  void states_backward(Tile d_state, Tile state, Tile d_next) {
    if (d_next.data != nullptr) {
      PerToken leaving{};
      scale_rows(u_, u_, f());
      loops_.transpose(state_turned_.rows(), d_next.read(), dk_, dv_);
      add_through_state(d_k_, leaving, u_, k_);
      float sum = 0;
      for (int64_t i = 0; state.data != nullptr && i < dk_; ++i) sum += loops_.dot(state[i], d_next[i], dv_);
      sum *= e_[n_ - 1];
      for (int64_t i = 0; i < n_; sum += leaving[i++]) d_g_[i] += sum;
    }
    if (state.data == nullptr) return;
    PerToken entering{};
    scale_rows(out_, out_, e_.data());
    for (int64_t i = 0; i < n_; ++i) scale(v_[i], v_[i], -e_[i], dv_);
    loops_.transpose(state_turned_.rows(), state.read(), dk_, dv_);
    add_through_state(d_q_, entering, out_, q_);
    add_through_state(d_k_, entering, v_, k_);
    float sum = 0;
    for (int64_t i = n_ - 1; i >= 0; --i) {
      sum += entering[i];
      d_g_[i] += sum;
    }
    decay_and_add(d_state, d_next, q_, out_);
    loops_.multiply(d_state.rows(), k_.turned(), v_.read(), dk_, n_, dv_, true);
  }

  void decays_backward(float* sums) const {
    float d_log_rate = 0;
    float d_bias = 0;
    for (int64_t i = 0; i < n_; ++i) {
      *gate_[i] = d_g_[i] * g_slope_[i];
      d_log_rate += d_g_[i] * g_[i];
      d_bias += *gate_[i];
    }
    write(x_.gates, a_column(), gate_, 1);
    sums[head_] += d_log_rate;
    sums[a_column()] += d_bias;
  }

  void write_through_norm(int64_t column, Tile d_x, Tile x, const PerToken& scales, float inverse_square) const {
    for (int64_t i = 0; i < n_; ++i) {
      combine(d_x[i], d_x[i], scales[i], x[i], -scales[i] * inverse_square * loops_.dot(x[i], d_x[i], dk_), dk_);
    }
    write(x_.qkv, column, d_x, dk_);
  }

  void keys_backward() const {
    times(d_q_, a_sum_, k_, dk_, true);
    turned_times(d_k_, a_sum_, q_, dk_, true);
    times(d_k_, b_sum_, k_, dk_, true);
    turned_times(d_k_, b_sum_, k_, dk_, true);
    write_through_norm(query_column(), d_q_, q_, q_scales_, static_cast<float>(dk_));
    write_through_norm(key_column(), d_k_, k_, k_scales_, 1);
  }

  const DeltaHead& x_;
  const TileKernels& loops_;
  int64_t dk_;
  int64_t dv_;
  int64_t sharers_;
  float* history_;

  int64_t first_ = 0;  // Of the open chunk.
  int64_t n_ = 0;
  PerToken q_scales_{};
  PerToken k_scales_{};
  Tile q_, k_, d_q_, d_k_;
  Tile qk_, kk_;        // Q K' and K K'
  Tile a_sum_, b_sum_;  // Over the value heads.

  int64_t head_ = 0;  // The open value head.
  PerToken beta_{};
  PerToken g_{};
  PerToken g_slope_{};  // By a.
  PerToken e_{};
  PerToken d_g_{};
  Tile decay_, scores_;  // D and P
  Tile system_;          // -N beta
  Tile w_, u_, out_, v_, a_, b_;
  Tile gate_;           // [tokens,1]
  Tile turned_;         // K' or U'
  Tile state_turned_;   // S' or Z'
  Tile through_state_;  // [tokens,dk]
  Tile states_;         // [value heads * dk, dv]
};

void head_forward(const DeltaHead& head, float* workspace, float* state) { Head(head, workspace).forward(state); }
void head_backward(const DeltaHead& head, float* workspace, float* sums) { Head(head, workspace).backward(sums); }

DeltaKernels delta_table() { return {head_forward, head_backward}; }

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {

HWY_EXPORT(delta_table);

DeltaKernels delta_kernels() { return HWY_DYNAMIC_DISPATCH(delta_table)(); }

}  // namespace shardfit::ops::kernels
#endif
