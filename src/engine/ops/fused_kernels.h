// The fused kernels, in CUDA C++. NVRTC compiles this text for the card at start-up (cuda/compiler.h). The tests
// compile the same text for the CPU and run it thread by thread (tests/cpp/ops/emulated_gpu.h).
//
// Every kernel loops over its work, so any grid gives a right result. Arithmetic is fp32 and each result is rounded
// once. There are no atomics, so results do not depend on timing. Indices have 64 bits.
#pragma once

#include "ops/fused_arguments.h"

#ifdef __CUDACC_RTC__
#define SHARDFIT_UNROLL _Pragma("unroll")
#else
#define SHARDFIT_UNROLL
#endif
// Unrolled, so that a pack stays in registers. NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is being declared.
#define SHARDFIT_EACH_LANE(i, count) SHARDFIT_UNROLL for (int i = 0; i < (count); ++i)

namespace shardfit::ops::fused {

// ---- Elements

struct BFloat16 {
  unsigned short bits;
};

struct Float16 {
  unsigned short bits;
};

#ifdef __CUDACC_RTC__
inline float fp16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline unsigned short float_to_fp16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

inline float widen(float x) { return x; }
inline float widen(BFloat16 x) { return __uint_as_float(static_cast<unsigned>(x.bits) << 16); }
inline float widen(Float16 x) { return fp16_to_float(x.bits); }

// Adds `noise`, which is below 2^16, and cuts the lower half off. That could turn a NaN into a number.
inline BFloat16 cut_to_bf16(float x, unsigned noise) {
  const unsigned bits = __float_as_uint(x);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return {static_cast<unsigned short>(is_nan ? 0x7fc0U : (bits + noise) >> 16)};
}

// To nearest, ties to even.
inline void narrow(float& to, float x) { to = x; }
inline void narrow(BFloat16& to, float x) { to = cut_to_bf16(x, 0x7fffU + ((__float_as_uint(x) >> 16) & 1U)); }
inline void narrow(Float16& to, float x) { to.bits = float_to_fp16(x); }

// ---- Packs

template <class T>
constexpr int kRowPack = kPackBytes / sizeof(T);

template <class T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Pack {
  T lanes[N];
};

template <int N>
struct Floats {
  float lanes[N];

  float& operator[](int i) { return lanes[i]; }
  float operator[](int i) const { return lanes[i]; }
};

template <int N, class T>
bool moves_at_once(const T* address, Index left) {
  return left >= N && reinterpret_cast<unsigned long long>(address) % alignof(Pack<T, N>) == 0;
}

// Only the first `left` elements exist. The other lanes get `padding`.
template <int N, class T>
Floats<N> load(const T* from, Index left, float padding = 0) {
  Floats<N> values;
  if (moves_at_once<N>(from, left)) {
    const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
    SHARDFIT_EACH_LANE(i, N) values[i] = widen(pack.lanes[i]);
  } else {
    SHARDFIT_EACH_LANE(i, N) values[i] = i < left ? widen(from[i]) : padding;
  }
  return values;
}

template <int N, class T>
void store(T* to, Index left, const Floats<N>& values) {
  Pack<T, N> pack;
  SHARDFIT_EACH_LANE(i, N) narrow(pack.lanes[i], values[i]);
  if (moves_at_once<N>(to, left)) {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  } else {
    SHARDFIT_EACH_LANE(i, N) {
      if (i < left) to[i] = pack.lanes[i];
    }
  }
}

// ---- Dealing the work to threads

template <class Body>
void for_each_item(Index count, const Body& body) {
  const Index threads = static_cast<Index>(gridDim.x) * blockDim.x;
  for (Index item = static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x; item < count; item += threads)
    body(item);
}

// body(first element, elements left)
template <class Body>
void for_each_flat_pack(Index count, const Body& body) {
  for_each_item((count + kFlatPack - 1) / kFlatPack,
                [&](Index item) { body(item * kFlatPack, count - item * kFlatPack); });
}

// body(row, first column, columns left)
template <int N, class Body>
void for_each_pack(Index rows, Index width, const Body& body) {
  const Index per_row = (width + N - 1) / N;
  for_each_item(rows * per_row, [&](Index item) {
    const Index row = item / per_row;
    const Index column = (item - row * per_row) * N;
    body(row, column, width - column);
  });
}

// The threads of one block share a row: body(first column, columns left). A thread gets the same columns every time.
template <int N, class Body>
void along_row(Index width, const Body& body) {
  for (Index column = threadIdx.x * N; column < width; column += blockDim.x * N) body(column, width - column);
}

// Every thread of the block must call this, and all get the same bits.
template <class Value, class Combine>
Value across_block(Value value, const Combine& combine) {
  __shared__ Value of_warp[kMostThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  if (blockDim.x == kWarp) return value;
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // Or a fast warp's next call would overwrite what a slow one has yet to read.
  return value;
}

template <class Value>
Value block_sum(Value value) {
  return across_block(value, [](Value a, Value b) { return a + b; });
}

// ---- Norms. A row is read from memory once, and then from the cache.

// A normed element is (x - mean) * scale.
struct Moments {
  float mean;
  float scale;
};

template <class T>
Moments moments_of(const T* x, const NormInput& in) {
  constexpr int N = kRowPack<T>;
  const auto width = static_cast<float>(in.width);
  float mean = 0;
  if (in.bias != nullptr) {
    along_row<N>(in.width, [&](Index column, Index left) {
      const Floats<N> values = load<N>(x + column, left);
      SHARDFIT_EACH_LANE(i, N) mean += values[i];
    });
    mean = block_sum(mean) / width;
  }
  float squares = 0;
  along_row<N>(in.width, [&](Index column, Index left) {
    const Floats<N> values = load<N>(x + column, left, mean);
    SHARDFIT_EACH_LANE(i, N) squares += (values[i] - mean) * (values[i] - mean);
  });
  return {mean, 1 / sqrtf(block_sum(squares) / width + in.epsilon)};
}

template <class T>
void run(const NormRows& a) {
  constexpr int N = kRowPack<T>;
  const NormInput& in = a.in;
  for (Index row = blockIdx.x; row < in.rows; row += gridDim.x) {
    const Index start = row * in.width;
    const T* x = static_cast<const T*>(in.x) + start;
    const Moments moments = moments_of(x, in);
    along_row<N>(in.width, [&](Index column, Index left) {
      Floats<N> values = load<N>(x + column, left);
      const Floats<N> weight = load<N>(static_cast<const T*>(in.weight) + column, left);
      if (a.copy != nullptr) store(static_cast<T*>(a.copy) + start + column, left, values);
      SHARDFIT_EACH_LANE(i, N) values[i] = (values[i] - moments.mean) * moments.scale * (weight[i] + in.gain_offset);
      if (in.bias != nullptr) {
        const Floats<N> bias = load<N>(static_cast<const T*>(in.bias) + column, left);
        SHARDFIT_EACH_LANE(i, N) values[i] += bias[i];
      }
      store(static_cast<T*>(a.y) + start + column, left, values);
    });
  }
}

template <class T>
void run(const NormRowsBackward& a) {
  constexpr int N = kRowPack<T>;
  const NormInput& in = a.in;
  for (Index row = blockIdx.x; row < in.rows; row += gridDim.x) {
    const Index start = row * in.width;
    const T* x = static_cast<const T*>(in.x) + start;
    const Moments moments = moments_of(x, in);
    if (a.moments != nullptr && threadIdx.x == 0) {
      a.moments[2 * row] = moments.mean;
      a.moments[2 * row + 1] = moments.scale;
    }

    // The normed x and its gradient. Lanes past the end hold 0.
    Floats<N> normed;
    Floats<N> d_normed;
    const auto read = [&](Index column, Index left) {
      normed = load<N>(x + column, left, moments.mean);
      d_normed = load<N>(static_cast<const T*>(a.d_y) + start + column, left);
      const Floats<N> weight = load<N>(static_cast<const T*>(in.weight) + column, left);
      SHARDFIT_EACH_LANE(i, N) {
        normed[i] = (normed[i] - moments.mean) * moments.scale;
        d_normed[i] *= weight[i] + in.gain_offset;
      }
    };

    // The parts of that gradient that the norm takes away: along the row itself and, if it centres, along a constant.
    float along_x = 0;
    float along_ones = 0;
    along_row<N>(in.width, [&](Index column, Index left) {
      read(column, left);
      SHARDFIT_EACH_LANE(i, N) {
        along_x += d_normed[i] * normed[i];
        along_ones += d_normed[i];
      }
    });
    along_x = block_sum(along_x) / static_cast<float>(in.width);
    along_ones = in.bias != nullptr ? block_sum(along_ones) / static_cast<float>(in.width) : 0;

    along_row<N>(in.width, [&](Index column, Index left) {
      T* d_x = static_cast<T*>(a.d_x) + start + column;
      Floats<N> sum = load<N>(d_x, left);
      read(column, left);
      SHARDFIT_EACH_LANE(i, N) sum[i] += (d_normed[i] - along_ones - normed[i] * along_x) * moments.scale;
      store(d_x, left, sum);
    });
  }
}

template <class T>
void run(const NormWeightSums& a) {
  constexpr int N = kRowPack<T>;
  for_each_pack<N>(a.bands, a.width, [&](Index band, Index column, Index left) {
    Floats<N> sum{};
    for (Index row = band; row < a.rows; row += a.bands) {
      const Floats<N> x = load<N>(static_cast<const T*>(a.x) + row * a.width + column, left);
      const Floats<N> d_y = load<N>(static_cast<const T*>(a.d_y) + row * a.width + column, left);
      const Moments moments{a.moments[2 * row], a.moments[2 * row + 1]};
      SHARDFIT_EACH_LANE(i, N) sum[i] += d_y[i] * ((x[i] - moments.mean) * moments.scale);
    }
    store(a.sums + band * a.width + column, left, sum);
  });
}

// ---- Rotary embedding. A thread turns a pack of pairs, which is two packs of elements.

template <class T>
void run(const Rotate& a) {
  constexpr int N = kRowPack<T>;
  for_each_pack<N>(a.tokens * a.heads, a.pairs, [&](Index row, Index pair, Index left) {
    const Index token = row / a.heads;
    T* head = static_cast<T*>(a.first) + token * a.token_stride + (row - token * a.heads) * a.head_dim;
    const float* angles = a.table + a.positions[token] * 2 * a.pairs + pair;
    const Floats<N> cosines = load<N>(angles, left);
    const Floats<N> sines = load<N>(angles + a.pairs, left);
    const auto turn = [&](float& low, float& high, int i) {
      const float sine = sines[i] * a.direction;
      const float new_low = low * cosines[i] - high * sine;
      high = high * cosines[i] + low * sine;
      low = new_low;
    };
    if (a.adjacent) {
      Floats<2 * N> both = load<2 * N>(head + 2 * pair, 2 * left);
      SHARDFIT_EACH_LANE(i, N) turn(both[2 * i], both[2 * i + 1], i);
      store(head + 2 * pair, 2 * left, both);
    } else {
      Floats<N> low = load<N>(head + pair, left);
      Floats<N> high = load<N>(head + a.pairs + pair, left);
      SHARDFIT_EACH_LANE(i, N) turn(low[i], high[i], i);
      store(head + pair, left, low);
      store(head + a.pairs + pair, left, high);
    }
  });
}

// ---- Norms of heads with the rotation. A head is read once, and stays in its team's registers.

// A thread's pack of the first half of a head, and the same of the second half.
template <int N>
struct Halves {
  Floats<N> low;
  Floats<N> high;
};

// One thread's part in one head. Past the last pair or the last head it has no elements, but still joins in the sums.
template <class T>
struct HeadPart {
  static constexpr int N = kRowPack<T>;

  const HeadInput& in;
  Index token;
  Index head;
  Index pair;  // Its first.
  Index left;  // Pairs from there on.

  bool is_key() const { return head >= in.query_heads; }
  T* in_qkv() const { return static_cast<T*>(in.qkv) + token * in.token_stride + head * 2 * in.pairs; }
  T* in_raw() const { return static_cast<T*>(in.raw) + (token * in.heads + head) * 2 * in.pairs; }

  template <class Element>
  Halves<N> read(const Element* from) const {
    return {load<N>(from + pair, left), load<N>(from + in.pairs + pair, left)};
  }

  template <class Element>
  void write(Element* to, const Halves<N>& values) const {
    store(to + pair, left, values.low);
    store(to + in.pairs + pair, left, values.high);
  }

  Halves<N> gain() const {
    Halves<N> gain = read(static_cast<const T*>(is_key() ? in.key_weight : in.query_weight));
    SHARDFIT_EACH_LANE(i, N) {
      gain.low[i] += in.gain_offset;
      gain.high[i] += in.gain_offset;
    }
    return gain;
  }

  // The mean of a * b over the whole head.
  float mean_product(const Halves<N>& a, const Halves<N>& b) const {
    float sum = 0;
    SHARDFIT_EACH_LANE(i, N) sum += a.low[i] * b.low[i] + a.high[i] * b.high[i];
    for (int distance = in.team / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffffU, sum, distance);
    return sum / static_cast<float>(2 * in.pairs);
  }

  float scale_of(const Halves<N>& x) const { return 1 / sqrtf(mean_product(x, x) + in.epsilon); }

  void rotate(Halves<N>& x, float direction) const {
    if (in.table == nullptr) return;
    const Halves<N> angles = read(in.table + in.positions[token] * 2 * in.pairs);  // Cosines and sines.
    SHARDFIT_EACH_LANE(i, N) {
      const float sine = angles.high[i] * direction;
      const float new_low = x.low[i] * angles.low[i] - x.high[i] * sine;
      x.high[i] = x.high[i] * angles.low[i] + x.low[i] * sine;
      x.low[i] = new_low;
    }
  }
};

// All threads of a block take the same number of turns, as their shuffles require.
template <class T, class Body>
void for_each_head(const HeadInput& in, const Body& body) {
  const Index count = in.tokens * in.heads;
  const Index teams = blockDim.x / in.team;
  const Index pair = threadIdx.x % in.team * kRowPack<T>;
  for (Index first = blockIdx.x * teams; first < count; first += gridDim.x * teams) {
    const Index wanted = first + threadIdx.x / in.team;
    const Index index = wanted < count ? wanted : 0;
    const Index token = index / in.heads;
    body(HeadPart<T>{in, token, index - token * in.heads, pair, wanted < count ? in.pairs - pair : 0});
  }
}

template <class T>
void run(const NormAndRotate& a) {
  constexpr int N = kRowPack<T>;
  for_each_head<T>(a.in, [&](const HeadPart<T>& part) {
    Halves<N> x = part.read(part.in_qkv());
    part.write(part.in_raw(), x);
    const Halves<N> gain = part.gain();
    const float scale = part.scale_of(x);
    SHARDFIT_EACH_LANE(i, N) {
      x.low[i] *= scale * gain.low[i];
      x.high[i] *= scale * gain.high[i];
    }
    part.rotate(x, 1);
    part.write(part.in_qkv(), x);
  });
}

// Adds up what the teams of a warp hold for the same elements. The first team writes the result.
template <class T>
void write_warp_sum(float* to, Halves<kRowPack<T>> sum, const HeadInput& in) {
  constexpr int N = kRowPack<T>;
  for (int distance = in.team; distance < kWarp; distance *= 2) {
    SHARDFIT_EACH_LANE(i, N) {
      sum.low[i] += __shfl_xor_sync(0xffffffffU, sum.low[i], distance);
      sum.high[i] += __shfl_xor_sync(0xffffffffU, sum.high[i], distance);
    }
  }
  const Index pair = threadIdx.x % kWarp * N;  // In the other teams, that is past the last.
  HeadPart<T>{in, 0, 0, pair, in.pairs - pair}.write(to, sum);
}

template <class T>
void run(const NormAndRotateBackward& a) {
  constexpr int N = kRowPack<T>;
  Halves<N> d_query_weight{};
  Halves<N> d_key_weight{};
  for_each_head<T>(a.in, [&](const HeadPart<T>& part) {
    Halves<N> d = part.read(part.in_qkv());
    Halves<N> normed = part.read(part.in_raw());
    const Halves<N> gain = part.gain();
    part.rotate(d, -1);
    const float scale = part.scale_of(normed);
    const bool exists = part.left > 0;
    // Selects, where an index would put the sums in memory.
    const auto add_to_sums = [&](float& of_query, float& of_key, float term) {
      of_query += exists && !part.is_key() ? term : 0;
      of_key += exists && part.is_key() ? term : 0;
    };
    SHARDFIT_EACH_LANE(i, N) {
      normed.low[i] *= scale;
      normed.high[i] *= scale;
      add_to_sums(d_query_weight.low[i], d_key_weight.low[i], d.low[i] * normed.low[i]);
      add_to_sums(d_query_weight.high[i], d_key_weight.high[i], d.high[i] * normed.high[i]);
      d.low[i] *= gain.low[i];
      d.high[i] *= gain.high[i];
    }
    const float along_x = part.mean_product(d, normed);
    SHARDFIT_EACH_LANE(i, N) {
      d.low[i] = (d.low[i] - normed.low[i] * along_x) * scale;
      d.high[i] = (d.high[i] - normed.high[i] * along_x) * scale;
    }
    part.write(part.in_qkv(), d);
  });
  if (a.sums == nullptr) return;
  const Index warp = (static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp;
  write_warp_sum<T>(a.sums + warp * 4 * a.in.pairs, d_query_weight, a.in);
  write_warp_sum<T>(a.sums + (warp * 4 + 2) * a.in.pairs, d_key_weight, a.in);
}

// ---- The MLP's activation

struct Tangent {
  float value;
  float slope;
};

// All but the exact GELU are x * sigmoid(z): z is x for SiLU, and twice the argument of GELU's tanh.
inline Tangent activation_at(float x, Curve curve) {
  if (curve == Curve::kGelu) {
    const float below = 0.5F * erfcf(-0.70710678F * x);
    return {x * below, below + 0.39894228F * x * expf(-0.5F * x * x)};
  }
  const bool gelu = curve == Curve::kGeluTanh;
  const float linear = gelu ? 1.5957691216F : curve == Curve::kQuickGelu ? 1.702F : 1;  // The first is 2 sqrt(2 / pi).
  const float cubic = gelu ? 1.5957691216F * 0.044715F * x * x : 0;
  const float sigmoid = 1 / (1 + expf(-x * (linear + cubic)));
  const float value = x * sigmoid;
  return {value, sigmoid + value * (1 - sigmoid) * (linear + 3 * cubic)};
}

template <class T>
void run(const Activate& a) {
  constexpr int N = kRowPack<T>;
  const ActivationShape& shape = a.shape;
  for_each_pack<N>(shape.rows, shape.width, [&](Index row, Index column, Index left) {
    const T* gate = static_cast<const T*>(a.x) + row * shape.width * (shape.gated ? 2 : 1) + column;
    Floats<N> y = load<N>(gate, left);
    const Floats<N> up = load<N>(gate + shape.width, shape.gated ? left : 0, 1);
    SHARDFIT_EACH_LANE(i, N) y[i] = activation_at(y[i], shape.curve).value * up[i];
    store(static_cast<T*>(a.y) + row * shape.width + column, left, y);
  });
}

template <class T>
void run(const ActivateBackward& a) {
  constexpr int N = kRowPack<T>;
  const ActivationShape& shape = a.shape;
  for_each_pack<N>(shape.rows, shape.width, [&](Index row, Index column, Index left) {
    T* gate_at = static_cast<T*>(a.x) + row * shape.width * (shape.gated ? 2 : 1) + column;
    T* d_y_at = static_cast<T*>(a.d_y) + row * shape.width + column;
    const Index ups_left = shape.gated ? left : 0;
    Floats<N> gate = load<N>(gate_at, left);
    Floats<N> up = load<N>(gate_at + shape.width, ups_left, 1);
    Floats<N> d_y = load<N>(d_y_at, left);
    SHARDFIT_EACH_LANE(i, N) {
      const Tangent f = activation_at(gate[i], shape.curve);
      const float y = f.value * up[i];
      gate[i] = d_y[i] * up[i] * f.slope;
      up[i] = d_y[i] * f.value;
      d_y[i] = y;
    }
    store(gate_at, left, gate);
    store(gate_at + shape.width, ups_left, up);
    store(d_y_at, left, d_y);
  });
}

// ---- Random bits

inline int draw(const Hash& hash, int seed, unsigned index) {
  int x = seed ^ static_cast<int>(index * static_cast<unsigned>(hash.spread));
  SHARDFIT_EACH_LANE(i, 2) {
    x = static_cast<int>(static_cast<unsigned>(x ^ (x >> hash.shifts[i])) * static_cast<unsigned>(hash.multipliers[i]));
  }
  return x;
}

template <class T>
void run(const Drop& a) {
  constexpr int N = kRowPack<T>;
  for_each_pack<N>(a.rows, a.width, [&](Index row, Index column, Index left) {
    T* to = static_cast<T*>(a.to) + row * a.width + column;
    const Floats<N> from = load<N>(static_cast<const T*>(a.from) + row * a.width + column, left);
    Floats<N> result = load<N>(to, a.add ? left : 0);
    const int seed = draw(a.hash, a.keys[row], a.site_index);
    SHARDFIT_EACH_LANE(i, N) {
      result[i] += from[i] * (draw(a.hash, seed, static_cast<unsigned>(column + i)) < a.threshold ? 0 : a.factor);
    }
    store(to, left, result);
  });
}

// ---- Cross-entropy

// One pass: each thread keeps its largest logit so far, and the sum of exp(logit - largest).
template <class T>
void run(const FoldLogSums& a) {
  constexpr int N = kRowPack<T>;
  const float minus_infinity = __uint_as_float(0xff800000U);
  const float lowest = __uint_as_float(0xff7fffffU);
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x) {
    const T* logits = static_cast<const T*>(a.logits) + row * a.width;
    float largest = lowest;  // Finite, so that a logit of -inf counts as 0. NaN and +inf make the sum NaN.
    float sum = 0;
    float earlier_largest = minus_infinity;  // Among the ids below the label.
    float total = 0;
    const Index label = a.labels[row] - a.first_id;
    along_row<N>(a.width, [&](Index column, Index left) {
      const Floats<N> values = load<N>(logits + column, left, minus_infinity);
      SHARDFIT_EACH_LANE(i, N) {
        if (column + i < label) earlier_largest = fmaxf(earlier_largest, values[i]);
        if (i < left) total += values[i];
      }
      const float before = largest;
      SHARDFIT_EACH_LANE(i, N) largest = fmaxf(largest, values[i]);
      float of_pack = 0;
      SHARDFIT_EACH_LANE(i, N) of_pack += expf(values[i] - largest);
      sum = sum * expf(before - largest) + of_pack;
    });
    const float of_row = across_block(largest, [](float x, float y) { return fmaxf(x, y); });
    sum = block_sum(sum * expf(largest - of_row));
    if (a.rivals != nullptr) {
      earlier_largest = across_block(earlier_largest, [](float x, float y) { return fmaxf(x, y); });
      total = block_sum(total);
    }
    if (threadIdx.x != 0) continue;
    const float earlier = a.log_sums[row];
    const float top = fmaxf(earlier, of_row);
    a.log_sums[row] = top + logf(expf(earlier - top) + sum * expf(of_row - top));
    if (label >= 0 && label < a.width) a.picked[row] = widen(logits[label]);
    if (a.rivals == nullptr) continue;
    a.rivals[row] = fmaxf(a.rivals[row], fmaxf(of_row, nextafterf(earlier_largest, -minus_infinity)));
    a.totals[row] += total;
  }
}

template <class T>
void run(const LogitGradients& a) {
  constexpr int N = kRowPack<T>;
  for_each_pack<N>(a.rows, a.width, [&](Index row, Index column, Index left) {
    T* logits = static_cast<T*>(a.logits) + row * a.width + column;
    Floats<N> values = load<N>(logits, left);
    const float log_sum = a.log_sums[row];
    const float scale = a.weights != nullptr ? a.scale * a.weights[row] : a.scale;
    const Index label_lane = a.labels[row] - a.first_id - column;
    SHARDFIT_EACH_LANE(i, N) {
      const float tanh = a.inverse_cap > 0 ? values[i] * a.inverse_cap : 0;
      values[i] = (expf(values[i] - log_sum) - (i == label_lane ? 1.0F : 0.0F)) * (1 - tanh * tanh) * scale;
    }
    store(logits, left, values);
  });
}

template <class T>
void run(const SoftCap& a) {
  constexpr int N = kRowPack<T>;
  for_each_pack<N>(1, a.count, [&](Index /*row*/, Index first, Index left) {
    Floats<N> values = load<N>(static_cast<T*>(a.x) + first, left);
    SHARDFIT_EACH_LANE(i, N) values[i] = a.cap * tanhf(values[i] / a.cap);
    store(static_cast<T*>(a.x) + first, left, values);
  });
}

// ---- Flat arrays

template <class T>
void run(const AddStochastically& a) {
  constexpr int N = kFlatPack;
  for_each_flat_pack(a.count, [&](Index first, Index left) {
    Floats<N> sum = load<N>(static_cast<BFloat16*>(a.to) + first, left);
    const Floats<N> terms = load<N>(a.from + first, left);
    SHARDFIT_EACH_LANE(i, N) {
      const auto noise = static_cast<unsigned>(draw(a.hash, 0, a.first_counter + static_cast<unsigned>(first + i)));
      sum[i] = widen(cut_to_bf16(sum[i] + terms[i], noise >> 16));
    }
    store(static_cast<BFloat16*>(a.to) + first, left, sum);
  });
}

// In fp64, where no finite element overflows.
template <class T>
void run(const SumSquares& a) {
  constexpr int N = kFlatPack;
  double sum = 0;
  for_each_flat_pack(a.count, [&](Index first, Index left) {
    const Floats<N> values = load<N>(static_cast<const T*>(a.x) + first, left);
    SHARDFIT_EACH_LANE(i, N) sum += static_cast<double>(values[i]) * static_cast<double>(values[i]);
  });
  sum = block_sum(sum);
  if (threadIdx.x == 0) a.sums[blockIdx.x] = sum;
}

inline void adam_element(float& w, float& m, float& v, float gradient, const AdamFactors& factors) {
  const float g = gradient * factors.gradient_scale;
  m += (g - m) * factors.one_minus_beta1;
  v = v * factors.beta2 + g * factors.one_minus_beta2 * g;
  w = w * factors.decay - m / (sqrtf(v) * factors.second_correction + factors.epsilon) * factors.step_size;
}

template <class T>
void run(const AdamW& a) {
  constexpr int N = kFlatPack;
  for_each_flat_pack(a.count, [&](Index first, Index left) {
    Floats<N> w = load<N>(a.weights + first, left);
    Floats<N> m = load<N>(a.first_moment + first, left);
    Floats<N> v = load<N>(a.second_moment + first, left);
    const Floats<N> gradient = load<N>(static_cast<const T*>(a.gradient) + first, left);
    SHARDFIT_EACH_LANE(i, N) adam_element(w[i], m[i], v[i], gradient[i], a.factors);
    store(a.weights + first, left, w);
    store(a.first_moment + first, left, m);
    store(a.second_moment + first, left, v);
    if (a.as_bf16 != nullptr) store(static_cast<BFloat16*>(a.as_bf16) + first, left, w);
    if (a.as_fp16 != nullptr) store(static_cast<Float16*>(a.as_fp16) + first, left, w);
  });
}

}  // namespace shardfit::ops::fused
