// The convolution and the gates, on the terms of ops/fused_kernels.h.
#pragma once

#include "ops/fused_delta_arguments.h"
#include "ops/fused_kernels.h"

namespace shardfit::ops::fused {

inline float logistic(float x) { return 1 / (1 + expf(-x)); }

inline Index row_start(const RowBounds& rows, Index row) {
  return rows.bounds != nullptr ? rows.bounds[row] : row * rows.tokens;
}

// The last row whose key(row) is at most `wanted`. The keys ascend from 0.
template <class Key>
Index last_row_within(const RowBounds& rows, Index wanted, const Key& key) {
  Index low = 0;
  for (Index high = rows.count; high - low > 1;) {
    const Index middle = (low + high) / 2;
    (key(middle) <= wanted ? low : high) = middle;
  }
  return low;
}

// ---- The convolution. A thread keeps its taps and the tokens that they meet in registers.

template <class T>
struct SlidingWindow {
  static constexpr int N = kFlatPack;
  static constexpr int kLast = kWindowTokens - 1;

  const Sliding& in;
  Index column;
  Index left;
  Floats<N> taps[kWindowTokens] = {};
  Floats<N> met[kWindowTokens] = {};

  // Calls body(token, the weighted sum) for each token of the run.
  template <class Body>
  void along(Index run, const Body& body) {
    SHARDFIT_EACH_LANE(tap, kWindowTokens) {
      const int index = tap - (kWindowTokens - in.taps);
      SHARDFIT_EACH_LANE(i, N) {
        if (index >= 0 && i < left)
          taps[tap][i] = widen(static_cast<const T*>(in.weight)[(column + i) * in.taps + index]);
      }
    }
    const Index begin = run * in.run;
    const Index end = begin + in.run < in.rows.tokens ? begin + in.run : in.rows.tokens;
    const int step = in.backward ? -1 : 1;
    Index token = in.backward ? end - 1 : begin;
    Index row = last_row_within(in.rows, token, [&](Index each) { return row_start(in.rows, each); });
    for (; token >= begin && token < end; row += step) {
      const Index row_begin = row_start(in.rows, row);
      const Index row_end = row_start(in.rows, row + 1);
      SHARDFIT_EACH_LANE(tap, kLast) met[tap + 1] = token_at(token - step * (kLast - tap), row_begin, row_end);
      for (; token >= begin && token < end && token >= row_begin && token < row_end; token += step) {
        SHARDFIT_EACH_LANE(tap, kLast) met[tap] = met[tap + 1];
        met[kLast] = token_at(token, row_begin, row_end);
        Floats<N> sums{};
        SHARDFIT_EACH_LANE(tap, kWindowTokens) { SHARDFIT_EACH_LANE(i, N) sums[i] += taps[tap][i] * met[tap][i]; }
        body(token, sums);
      }
    }
  }

  Floats<N> token_at(Index token, Index row_begin, Index row_end) const {
    if (token >= row_begin && token < row_end) {
      return load<N>(static_cast<const T*>(in.from) + token * in.stride + column, left);
    }
    if (in.history == nullptr) return {};
    return load<N>(static_cast<const T*>(in.history) + (kLast + token) * in.channels + column, left);
  }
};

template <class T>
void run(const Convolve& a) {
  constexpr int N = kFlatPack;
  const Sliding& in = a.in;
  for_each_pack<N>((in.rows.tokens + in.run - 1) / in.run, in.channels, [&](Index band, Index column, Index left) {
    SlidingWindow<T> window{in, column, left};
    window.along(band, [&](Index token, Floats<N> sums) {
      SHARDFIT_EACH_LANE(i, N) sums[i] *= in.backward ? 1 : logistic(sums[i]);
      store(static_cast<T*>(a.to) + token * a.to_stride + column, left, sums);
    });
  });
}

template <class T>
void run(const ConvolveSlopes& a) {
  constexpr int N = kFlatPack;
  const Sliding& in = a.in;
  for_each_pack<N>((in.rows.tokens + in.run - 1) / in.run, in.channels, [&](Index band, Index column, Index left) {
    SlidingWindow<T> window{in, column, left};
    Floats<N> d_taps[kWindowTokens] = {};
    window.along(band, [&](Index token, const Floats<N>& sums) {
      T* d_y = static_cast<T*>(a.d_y) + token * in.channels + column;
      Floats<N> d_sums = load<N>(d_y, left);
      SHARDFIT_EACH_LANE(i, N) {
        d_sums[i] *= activation_at(sums[i], Curve::kSilu).slope;
        SHARDFIT_EACH_LANE(tap, kWindowTokens) d_taps[tap][i] += d_sums[i] * window.met[tap][i];
      }
      store(d_y, left, d_sums);
    });
    if (a.sums == nullptr) return;
    SHARDFIT_EACH_LANE(tap, kWindowTokens) {
      store(a.sums + (band * kWindowTokens + tap) * in.channels + column, left, d_taps[tap]);
    }
  });
}

// ---- Gates

template <class T>
void run(const SigmoidGate& a) {
  constexpr int N = kRowPack<T>;
  for_each_pack<N>(1, a.count, [&](Index /*row*/, Index first, Index left) {
    T* y_at = static_cast<T*>(a.y) + first;
    T* gate_at = static_cast<T*>(a.gate) + first;
    const Floats<N> x = load<N>(static_cast<const T*>(a.x) + first, left);
    Floats<N> gate = load<N>(gate_at, left);
    Floats<N> y = a.backward ? load<N>(y_at, left) : x;
    SHARDFIT_EACH_LANE(i, N) {
      const float open = logistic(gate[i]);
      y[i] *= open;
      gate[i] = y[i] * x[i] * (1 - open);
    }
    store(y_at, left, y);
    if (a.backward) store(gate_at, left, gate);
  });
}

// One warp's head. Past the last head it has no elements, but still joins in the sums.
template <class T>
struct GatedHead {
  static constexpr int N = kFlatPack;

  const GatedHeads& in;
  Index width;
  T* y;
  T* x;
  T* gate;

  // body(first column, columns left, those of x, those of the weight)
  template <class Body>
  void along(const Body& body) const {
    for (Index column = threadIdx.x % kWarp * N; column < width; column += kWarp * N) {
      const Index left = width - column;
      body(column, left, load<N>(x + column, left), load<N>(static_cast<const T*>(in.weight) + column, left));
    }
  }

  float mean_of(float sum) const {
    for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffffU, sum, distance);
    return sum / static_cast<float>(in.head_dim);
  }

  float scale() const {
    float squares = 0;
    along([&](Index /*column*/, Index /*left*/, const Floats<N>& values, const Floats<N>& /*weight*/) {
      SHARDFIT_EACH_LANE(i, N) squares += values[i] * values[i];
    });
    return 1 / sqrtf(mean_of(squares) + in.epsilon);
  }
};

template <class T, class Body>
void for_each_gated_head(const GatedHeads& in, const Body& body) {
  const Index count = in.tokens * in.heads;
  const Index warps = blockDim.x / kWarp;
  for (Index first = blockIdx.x * warps; first < count; first += gridDim.x * warps) {
    const Index wanted = first + threadIdx.x / kWarp;
    const Index index = wanted < count ? wanted : 0;
    body(GatedHead<T>{in, wanted < count ? in.head_dim : 0, static_cast<T*>(in.y) + index * in.head_dim,
                      static_cast<T*>(in.x) + index * in.head_dim,
                      static_cast<T*>(in.gate) + index / in.heads * in.gate_stride + index % in.heads * in.head_dim});
  }
}

template <class T>
void run(const GatedNorm& a) {
  constexpr int N = kFlatPack;
  for_each_gated_head<T>(a.in, [&](const GatedHead<T>& head) {
    const float scale = head.scale();
    head.along([&](Index column, Index left, const Floats<N>& x, const Floats<N>& weight) {
      Floats<N> y = load<N>(head.gate + column, left);
      SHARDFIT_EACH_LANE(i, N) y[i] *= logistic(y[i]) * (x[i] * scale) * weight[i];
      store(head.y + column, left, y);
    });
  });
}

template <class T>
void run(const GatedNormBackward& a) {
  constexpr int N = kFlatPack;
  const Index warp = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  for_each_gated_head<T>(a.in, [&](const GatedHead<T>& head) {
    const float scale = head.scale();
    float products = 0;
    head.along([&](Index column, Index left, const Floats<N>& x, const Floats<N>& weight) {
      const Floats<N> gate = load<N>(head.gate + column, left);
      Floats<N> terms = load<N>(head.y + column, left);
      SHARDFIT_EACH_LANE(i, N) {
        terms[i] *= gate[i] * logistic(gate[i]) * (x[i] * scale);
        products += terms[i] * weight[i];
      }
      if (a.sums == nullptr) return;
      float* sums = a.sums + warp * a.in.head_dim + column;
      const Floats<N> before = load<N>(sums, left);
      SHARDFIT_EACH_LANE(i, N) terms[i] += before[i];
      store(sums, left, terms);
    });
    const float along_x = head.mean_of(products);
    head.along([&](Index column, Index left, Floats<N> x, const Floats<N>& weight) {
      Floats<N> gate = load<N>(head.gate + column, left);
      Floats<N> y = load<N>(head.y + column, left);
      SHARDFIT_EACH_LANE(i, N) {
        const Tangent open = activation_at(gate[i], Curve::kSilu);
        const float normed = x[i] * scale;
        const float upstream = y[i] * weight[i];
        x[i] = (upstream * open.value - normed * along_x) * scale;
        gate[i] = upstream * normed * open.slope;
        y[i] = normed * weight[i] * open.value;
      }
      store(head.x + column, left, x);
      store(head.gate + column, left, gate);
      store(head.y + column, left, y);
    });
  });
}

}  // namespace shardfit::ops::fused
