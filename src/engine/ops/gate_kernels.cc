#include "ops/gate_kernels.h"

#include <cmath>

#include "ops/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/gate_kernels.cc"
#include <hwy/foreach_target.h>

#include "ops/activation_inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardfit::ops::kernels::HWY_NAMESPACE {
namespace {

template <class T>
struct GateLoops {
  static HWY_INLINE Floats get(const void* x, int64_t i, int64_t count) {
    return load(static_cast<const T*>(x) + i, count);
  }
  static HWY_INLINE void put(Floats v, void* x, int64_t i, int64_t count) { store(v, static_cast<T*>(x) + i, count); }

  static HWY_INLINE Floats weighed(const Window& window, Rows<const float> taps, int64_t i, int64_t count) {
    Floats sum = splat(0);
    SHARDFIT_UNROLLED for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      sum = hn::MulAdd(get(window[tap], i, count), load(taps.data + tap * taps.stride + i, count), sum);
    }
    return sum;
  }

  static void convolve(void* y, const Window& tokens, Rows<const float> taps, int64_t n, bool activate) {
    const Window window = tokens;  // A copy, which the stores cannot alias.
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats sum = weighed(window, taps, i, count);
      put(activate ? hn::Mul(sum, sigmoid(sum)) : sum, y, i, count);
    });
  }

  static void convolve_slopes(void* d_y, float* d_taps, const Window& tokens, Rows<const float> taps, int64_t n) {
    const Window window = tokens;
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats slope = activated(weighed(window, taps, i, count), Activation::kSilu).slope;
      const Floats d_sum = hn::Mul(get(d_y, i, count), slope);
      put(d_sum, d_y, i, count);
      if (d_taps == nullptr) return;
      SHARDFIT_UNROLLED for (int tap = 0; tap < kConvolutionTaps; ++tap) {
        float* sums = d_taps + tap * taps.stride + i;
        store(hn::MulAdd(d_sum, get(window[tap], i, count), load(sums, count)), sums, count);
      }
    });
  }

  static void sigmoid_gate(void* y, const void* x, const void* gate, int64_t n) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      put(hn::Mul(get(x, i, count), sigmoid(get(gate, i, count))), y, i, count);
    });
  }

  static void sigmoid_gate_backward(void* d_y, void* gate, const void* x, int64_t n) {
    for_each_vector(n, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats open = sigmoid(get(gate, i, count));
      const Floats d_x = hn::Mul(get(d_y, i, count), open);
      put(d_x, d_y, i, count);
      put(hn::Mul(hn::Mul(d_x, get(x, i, count)), hn::Sub(splat(1), open)), gate, i, count);
    });
  }

  static Floats scale_of(const void* x, int64_t first, const HeadNorm& norm) {
    Floats squares = splat(0);
    for_each_vector(norm.head_dim, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
      const Floats value = get(x, first + i, count);
      squares = hn::MulAdd(value, value, squares);
    });
    return splat(1 / std::sqrt(sum_of(squares) / static_cast<float>(norm.head_dim) + norm.epsilon));
  }

  static void gated_norm(void* y, const void* x, const void* gate, const HeadNorm& settings) {
    const HeadNorm norm = settings;
    for (int64_t first = 0; first < norm.heads * norm.head_dim; first += norm.head_dim) {
      const Floats scale = scale_of(x, first, norm);
      for_each_vector(norm.head_dim, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
        const Floats normed = hn::Mul(hn::Mul(get(x, first + i, count), scale), get(norm.weight, i, count));
        put(hn::Mul(normed, activated(get(gate, first + i, count), Activation::kSilu).value), y, first + i, count);
      });
    }
  }

  static void gated_norm_backward(void* x, void* gate, float* d_weight, void* d_y, const HeadNorm& settings) {
    const HeadNorm norm = settings;
    for (int64_t first = 0; first < norm.heads * norm.head_dim; first += norm.head_dim) {
      const Floats scale = scale_of(x, first, norm);
      Floats products = splat(0);
      for_each_vector(norm.head_dim, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
        const Floats open = activated(get(gate, first + i, count), Activation::kSilu).value;
        const Floats term =
            hn::Mul(hn::Mul(get(d_y, first + i, count), open), hn::Mul(get(x, first + i, count), scale));
        products = hn::MulAdd(term, get(norm.weight, i, count), products);
        store(hn::Add(term, load(d_weight + i, count)), d_weight + i, count);
      });
      const Floats along_x = splat(sum_of(products) / static_cast<float>(norm.head_dim));
      for_each_vector(norm.head_dim, [&](int64_t i, int64_t count) SHARDFIT_VECTOR_BODY {
        const Activated open = activated(get(gate, first + i, count), Activation::kSilu);
        const Floats normed = hn::Mul(get(x, first + i, count), scale);
        const Floats weight = get(norm.weight, i, count);
        const Floats upstream = hn::Mul(get(d_y, first + i, count), weight);
        put(hn::Mul(hn::NegMulAdd(normed, along_x, hn::Mul(upstream, open.value)), scale), x, first + i, count);
        put(hn::Mul(hn::Mul(upstream, normed), open.slope), gate, first + i, count);
        put(hn::Mul(hn::Mul(normed, weight), open.value), d_y, first + i, count);
      });
    }
  }
};

GateKernels gate_table(DType type) {
  return with_element(type, [](auto element) HWY_ATTR {
    using L = GateLoops<decltype(element)>;
    return GateKernels{L::convolve,   L::convolve_slopes,    L::sigmoid_gate, L::sigmoid_gate_backward,
                       L::gated_norm, L::gated_norm_backward};
  });
}

}  // namespace
}  // namespace shardfit::ops::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardfit::ops::kernels {

HWY_EXPORT(gate_table);

GateKernels gate_kernels(DType type) { return HWY_DYNAMIC_DISPATCH(gate_table)(type); }

}  // namespace shardfit::ops::kernels
#endif
