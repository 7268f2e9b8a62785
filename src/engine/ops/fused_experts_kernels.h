// The kernels of ops/sinks.h, and of ops/experts.h but for the products, on the terms of ops/fused_kernels.h.
#pragma once

#include "ops/fused_experts_arguments.h"
#include "ops/fused_kernels.h"

namespace shardfit::ops::fused {

// ---- Routing

template <class T>
void run(const RouteTokens& a) {
  for_each_item(a.router.tokens, [&](Index token) { a.route(token); });
}

template <class T>
void run(const RouteTokensBackward& a) {
  for_each_item(a.router.tokens, [&](Index token) {
    T* d_logits = static_cast<T*>(a.d_logits) + token * a.router.experts;
    a.take_back(token, [&](int expert, float value) { narrow(d_logits[expert], value); });
  });
}

// body(expert, run, first pick, end). Neighbouring threads read the same picks.
template <class Body>
void for_each_pick_run(const PickRuns& in, const Body& body) {
  for_each_item(in.runs * in.experts, [&](Index item) {
    const Index run = item / in.experts;
    const Index end = (run + 1) * kPickRun;
    body(static_cast<int>(item - run * in.experts), run, run * kPickRun, end < in.count ? end : in.count);
  });
}

template <class T>
void run(const CountPicks& a) {
  for_each_pick_run(a.in, [&](int expert, Index run, Index first, Index end) {
    int count = 0;
    for (Index pick = first; pick < end; ++pick) count += a.in.picks[pick] == expert ? 1 : 0;
    a.in.counts[run * a.in.experts + expert] = count;
  });
}

// Several runs at a time, so that their loads overlap.
template <class T>
void run(const SumPickRuns& a) {
  constexpr int kAtOnce = 16;
  for_each_item(a.in.experts, [&](Index expert) {
    int sum = 0;
    for (Index first = 0; first <= a.in.runs; first += kAtOnce) {
      int* counts = a.in.counts + first * a.in.experts + expert;
      int own[kAtOnce];
      SHARDFIT_EACH_LANE(i, kAtOnce) own[i] = first + i < a.in.runs ? counts[static_cast<Index>(i) * a.in.experts] : 0;
      SHARDFIT_EACH_LANE(i, kAtOnce) {
        if (first + i <= a.in.runs) counts[static_cast<Index>(i) * a.in.experts] = sum;
        sum += own[i];
      }
    }
  });
}

template <class T>
void run(const PlacePicks& a) {
  for_each_pick_run(a.in, [&](int expert, Index run, Index first, Index end) {
    int row = a.in.counts[run * a.in.experts + expert];
    for (int earlier = 0; earlier < expert; ++earlier) row += a.in.counts[a.in.runs * a.in.experts + earlier];
    if (run == 0) a.starts[expert] = row;
    if (run == 0 && expert == 0) a.starts[a.in.experts] = static_cast<int>(a.in.count);
    for (Index pick = first; pick < end; ++pick) {
      if (a.in.picks[pick] != expert) continue;
      a.rows[pick] = row;
      a.tokens[row] = static_cast<int>(pick) / a.picked;
      a.row_weights[row++] = a.weights[pick];
    }
  });
}

template <class T>
void run(const CombinePicks& a) {
  constexpr int N = kRowPack<T>;
  for_each_pack<N>(a.tokens, a.width, [&](Index token, Index column, Index left) {
    T* y = static_cast<T*>(a.y) + token * a.width + column;
    Floats<N> sum = load<N>(y, left);
    for (int j = 0; j < a.picked; ++j) {
      const Index row = a.rows[token * a.picked + j];
      const Floats<N> term = load<N>(static_cast<const T*>(a.sorted) + row * a.width + column, left);
      SHARDFIT_EACH_LANE(i, N) sum[i] += term[i];
    }
    store(y, left, sum);
  });
}

// ---- The activation

// A pack of one row's gates, and the ups that go with them.
template <class T>
struct GatePack {
  static constexpr int N = kRowPack<T>;
  Floats<N> gate;
  Floats<N> up;

  GatePack(const GatedRows& in, Index row, Index column, Index left) {
    const T* x = static_cast<const T*>(in.x) + row * 2 * in.shape.width;
    if (in.shape.interleaved) {
      const Floats<2 * N> both = load<2 * N>(x + 2 * column, 2 * left);
      SHARDFIT_EACH_LANE(i, N) {
        gate[i] = both[2 * i];
        up[i] = both[2 * i + 1];
      }
    } else {
      gate = load<N>(x + column, left);
      up = load<N>(x + in.shape.width + column, left);
    }
  }

  void write(const GatedRows& in, Index row, Index column, Index left) const {
    T* x = static_cast<T*>(in.x) + row * 2 * in.shape.width;
    if (in.shape.interleaved) {
      Floats<2 * N> both;
      SHARDFIT_EACH_LANE(i, N) {
        both[2 * i] = gate[i];
        both[2 * i + 1] = up[i];
      }
      store(x + 2 * column, 2 * left, both);
    } else {
      store(x + column, left, gate);
      store(x + in.shape.width + column, left, up);
    }
  }
};

struct Gated {
  float value;
  float by_gate;  // The slopes.
  float by_up;
};

inline Gated gated_at(float gate, float up, const GateShape& shape) {
  const bool gate_cut = gate > shape.limit;
  const bool up_cut = fabsf(up) > shape.limit;
  if (gate_cut) gate = shape.limit;
  const float factor = (up_cut ? copysignf(shape.limit, up) : up) + shape.up_offset;
  const float open = 1 / (1 + expf(-shape.sharpness * gate));
  const float swish = gate * open;
  return {swish * factor, gate_cut ? 0 : (open + swish * (1 - open) * shape.sharpness) * factor, up_cut ? 0 : swish};
}

template <class T>
void run(const ActivateExperts& a) {
  constexpr int N = kRowPack<T>;
  const GatedRows& in = a.in;
  const Index first = in.first();
  for_each_pack<N>(in.end() - first, in.shape.width, [&](Index nth, Index column, Index left) {
    const Index row = first + nth;
    const GatePack<T> x(in, row, column, left);
    const float weight = in.row_weights[row];
    Floats<N> y;
    SHARDFIT_EACH_LANE(i, N) y[i] = gated_at(x.gate[i], x.up[i], in.shape).value * weight;
    store(static_cast<T*>(in.y) + row * in.shape.width + column, left, y);
  });
}

template <class T>
void run(const ActivateExpertsBackward& a) {
  constexpr int N = kRowPack<T>;
  const GatedRows& in = a.in;
  const Index end = in.end();
  for (Index row = in.first() + blockIdx.x; row < end; row += gridDim.x) {
    const float weight = in.row_weights[row];
    float d_weight = 0;
    along_row<N>(in.shape.width, [&](Index column, Index left) {
      T* y_at = static_cast<T*>(in.y) + row * in.shape.width + column;
      GatePack<T> x(in, row, column, left);
      Floats<N> y = load<N>(y_at, left);
      SHARDFIT_EACH_LANE(i, N) {
        const Gated f = gated_at(x.gate[i], x.up[i], in.shape);
        d_weight += y[i] * f.value;
        x.gate[i] = y[i] * weight * f.by_gate;
        x.up[i] = y[i] * weight * f.by_up;
        y[i] = f.value * weight;
      }
      x.write(in, row, column, left);
      store(y_at, left, y);
    });
    d_weight = block_sum(d_weight);
    if (threadIdx.x == 0) a.d_row_weights[row] = d_weight;
  }
}

// ---- Attention sinks

// body(the head's first element, the place of its log sum, its sink)
template <class T, class Body>
void for_each_sink_head(const SinkHeads& in, const Body& body) {
  for_each_item(in.tokens * in.heads, [&](Index item) {
    const Index head = item % in.heads;
    body(item * in.head_dim, head * in.tokens + item / in.heads, widen(static_cast<const T*>(in.sinks)[head]));
  });
}

template <class T>
void run(const AddSinks& a) {
  constexpr int N = kRowPack<T>;
  for_each_sink_head<T>(a.in, [&](Index first, Index place, float sink) {
    T* out = static_cast<T*>(a.in.out) + first;
    const float before = a.in.log_sums[place];
    const float share = 1 / (1 + expf(sink - before));
    a.in.log_sums[place] = with_sink(before, sink);
    for (int column = 0; column < a.in.head_dim; column += N) {
      Floats<N> values = load<N>(out + column, a.in.head_dim - column);
      SHARDFIT_EACH_LANE(i, N) values[i] *= share;
      store(out + column, a.in.head_dim - column, values);
    }
  });
}

template <class T>
void run(const SinkTerms& a) {
  constexpr int N = kRowPack<T>;
  for_each_sink_head<T>(a.in, [&](Index first, Index place, float sink) {
    float dot = 0;
    for (int column = 0; column < a.in.head_dim; column += N) {
      const Floats<N> out = load<N>(static_cast<const T*>(a.in.out) + first + column, a.in.head_dim - column);
      const Floats<N> d_out = load<N>(static_cast<const T*>(a.d_out) + first + column, a.in.head_dim - column);
      SHARDFIT_EACH_LANE(i, N) dot += out[i] * d_out[i];
    }
    a.terms[place] = -dot * expf(sink - a.in.log_sums[place]);
  });
}

}  // namespace shardfit::ops::fused
