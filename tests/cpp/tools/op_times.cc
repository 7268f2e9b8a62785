// Times each op of a step at one model's sizes, and prints a line of JSON for each: its seconds, and the FLOP and the
// bytes that it cannot do without. The first two lines are the device's own ceilings: a large copy and a large product.
//
// Usage: op_times TYPE CAPABILITY TOKENS ROW_TOKENS HIDDEN MLP HEADS KV_HEADS
// With a CAPABILITY (90 for sm90) it runs on the GPU, and libshardfit_cuda.so must be preloaded. 0 is the CPU.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "ops/fused.h"

namespace shardfit {
namespace {

using ops::Into;
using Call = std::function<void()>;

struct Sizes {
  int capability;
  int64_t tokens;
  int64_t row_tokens;
  int64_t hidden;
  int64_t mlp;
  int64_t heads;
  int64_t kv_heads;
};

class OpTimes {
 public:
  OpTimes(at::ScalarType type, const Sizes& sizes)
      : type_(type),
        sizes_(sizes),
        device_(sizes.capability > 0 ? at::kCUDA : at::kCPU),
        element_(static_cast<double>(at::elementSize(type))),
        head_dim_(sizes.hidden / sizes.heads),
        qkv_width_((sizes.heads + 2 * sizes.kv_heads) * head_dim_),
        tile_(device_.is_cuda() ? 16384 : 1024) {}

  void run() const {
    ceilings();
    products("qkv", sizes_.hidden, qkv_width_);
    products("attention out", sizes_.hidden, sizes_.hidden);
    products("mlp in", sizes_.hidden, 2 * sizes_.mlp);
    products("mlp out", sizes_.mlp, sizes_.hidden);
    products("head tile", sizes_.hidden, tile_);
    attention();
    norms();
    rows();
    loss();
    update();
  }

 private:
  // Never zeros, on which a card draws less power and runs faster.
  Tensor values(at::IntArrayRef sizes, at::ScalarType type) const {
    return at::empty(sizes, at::TensorOptions(device_).dtype(type)).uniform_(-1, 1);
  }
  Tensor values(at::IntArrayRef sizes) const { return values(sizes, type_); }
  Tensor per_token(int64_t width) const { return values({sizes_.tokens, width}); }
  Tensor counting(int64_t count) const { return at::arange(count, at::TensorOptions(device_).dtype(at::kInt)); }
  double bytes_per_token(int64_t elements) const { return element_ * sizes_.tokens * elements; }

  // `make` gives a call on operands of its own. Several take turns, so that none finds its operands in the cache.
  void time(const std::string& op, double flop, double bytes, const std::function<Call()>& make) const {
    const double beyond_cache = device_.is_cuda() ? 256e6 : 0;
    std::vector<Call> calls(static_cast<int>(std::clamp(std::ceil(beyond_cache / bytes), 1.0, 16.0)));
    std::ranges::generate(calls, make);
    const Tensor flag = values({1});
    const auto seconds_each = [&](int rounds) {
      const auto start = std::chrono::steady_clock::now();
      for (int round = 0; round < rounds; ++round) {
        for (const Call& call : calls) call();
      }
      flag.cpu();  // Waits for the device.
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / rounds;
    };
    seconds_each(1);  // Compiles and loads the kernels.
    const double sample_seconds = device_.is_cuda() ? 0.02 : 0.002;
    const int rounds = static_cast<int>(std::clamp(sample_seconds / seconds_each(1), 1.0, 100.0));
    std::array<double, 7> samples{};
    std::ranges::generate(samples, [&] { return seconds_each(rounds) / static_cast<double>(calls.size()); });
    std::ranges::sort(samples);
    fmt::print(R"({{"op": "{}", "seconds": {}, "flop": {}, "bytes": {}}}{})", op, samples[3], flop, bytes, '\n');
    std::fflush(stdout);
  }

  void ceilings() const {
    const int64_t elements = device_.is_cuda() ? 1 << 28 : 1 << 22;
    time("a large copy", 0, 2 * element_ * elements,
         [&] { return [to = values({elements}), from = values({elements})] { to.copy_(from); }; });
    const int64_t side = device_.is_cuda() ? 8192 : 512;
    time("a large product", 2.0 * side * side * side, 3 * element_ * side * side, [&] {
      return [c = values({side, side}), a = values({side, side}), b = values({side, side})] {
        ops::matmul(c, a, b.t(), Into::kReplace);
      };
    });
  }

  void products(const std::string& name, int64_t inputs, int64_t outputs) const {
    const double flop = 2.0 * sizes_.tokens * inputs * outputs;
    const double activations = bytes_per_token(inputs + outputs);
    time(name + ", forward", flop, activations + element_ * inputs * outputs, [&] {
      return [y = per_token(outputs), x = per_token(inputs), weight = values({outputs, inputs})] {
        ops::matmul(y, x, weight.t(), Into::kReplace);
      };
    });
    time(name + ", input's gradient", flop, activations + element_ * inputs * outputs, [&] {
      return [d_x = per_token(inputs), d_y = per_token(outputs), weight = values({outputs, inputs})] {
        ops::matmul(d_x, d_y, weight, Into::kReplace);
      };
    });
    time(name + ", weight's gradient", flop, activations + 8.0 * inputs * outputs, [&] {
      return [sum = values({outputs, inputs}, at::kFloat), d_y = per_token(outputs), x = per_token(inputs)] {
        ops::matmul(sum, d_y.t(), x, Into::kAdd);
      };
    });
  }

  // The causal half counts. The backward has five products for the forward's two.
  void attention() const {
    const ops::AttentionShape shape{sizes_.heads, sizes_.kv_heads, head_dim_, sizes_.capability};
    ops::PackedRows packed{.device_bounds = counting(sizes_.tokens / sizes_.row_tokens + 1).mul_(sizes_.row_tokens)};
    for (int64_t at = 0; at <= sizes_.tokens; at += sizes_.row_tokens) packed.bounds.push_back(at);
    const double flop = 2.0 * sizes_.tokens * sizes_.row_tokens * sizes_.hidden;
    const double bytes = bytes_per_token(qkv_width_ + sizes_.hidden);
    const Tensor log_sums = values({sizes_.heads, sizes_.tokens}, at::kFloat);
    time("attention", flop, bytes, [&] {
      return [&, out = per_token(sizes_.hidden), qkv = per_token(qkv_width_)] {
        ops::attention(out, log_sums, qkv, packed, shape);
      };
    });
    const Tensor given = per_token(qkv_width_);
    const Tensor out = per_token(sizes_.hidden);
    ops::attention(out, log_sums, given, packed, shape);
    time("attention_backward, after a copy", 2.5 * flop, 2 * bytes + bytes_per_token(2 * qkv_width_), [&] {
      return [&, qkv = per_token(qkv_width_), d_out = per_token(sizes_.hidden)] {
        ops::attention_backward(qkv.copy_(given), d_out, out, log_sums, packed, shape);
      };
    });
  }

  void norms() const {
    const int64_t width = sizes_.hidden;
    const ops::Norm norm{NormKind::kRms, 1e-6, values({width}), {}};
    time("norm_and_copy", 0, bytes_per_token(3 * width), [&] {
      return [&, y = per_token(width), copy = per_token(width), x = per_token(width)] {
        ops::norm_and_copy(y, copy, x, norm);
      };
    });
    const Tensor d_weight = values({width}, at::kFloat);
    time("norm_backward", 0, bytes_per_token(4 * width), [&] {
      return [&, d_x = per_token(width), d_y = per_token(width), x = per_token(width)] {
        ops::norm_backward(d_x, d_weight, {}, d_y, x, norm);
      };
    });
  }

  void rows() const {
    const ops::RotaryShape shape{sizes_.heads + sizes_.kv_heads, head_dim_};
    const Tensor table = values({sizes_.row_tokens, head_dim_}, at::kFloat);
    const Tensor positions = counting(sizes_.tokens).remainder_(sizes_.row_tokens);
    time("rotary", 0, bytes_per_token(2 * shape.heads * head_dim_),
         [&] { return [&, qkv = per_token(qkv_width_)] { ops::rotary(qkv, shape, table, positions, false); }; });
    time("add_bias", 0, bytes_per_token(2 * qkv_width_),
         [&] { return [x = per_token(qkv_width_), bias = values({qkv_width_})] { ops::add_bias(x, bias); }; });
    time("bias_backward", 0, bytes_per_token(qkv_width_), [&] {
      return [sum = values({qkv_width_}, at::kFloat), d_y = per_token(qkv_width_)] { ops::bias_backward(sum, d_y); };
    });
    time("activate", 0, bytes_per_token(3 * sizes_.mlp), [&] {
      return [y = per_token(sizes_.mlp), x = per_token(2 * sizes_.mlp)] { ops::activate(y, x, Activation::kSilu); };
    });
    time("activate_backward", 0, bytes_per_token(6 * sizes_.mlp), [&] {
      return [d_y = per_token(sizes_.mlp), x = per_token(2 * sizes_.mlp)] {
        ops::activate_backward(x, d_y, Activation::kSilu);
      };
    });
  }

  void loss() const {
    const Tensor labels = counting(sizes_.tokens);
    const Tensor log_sums = values({sizes_.tokens}, at::kFloat);
    const Tensor picked = values({sizes_.tokens}, at::kFloat);
    time("cross_entropy_tile", 0, bytes_per_token(tile_), [&] {
      return [&, logits = per_token(tile_)] { ops::cross_entropy_tile(log_sums, picked, logits, labels, 0); };
    });
    time("cross_entropy_backward", 0, bytes_per_token(2 * tile_), [&] {
      return [&, logits = per_token(tile_)] { ops::cross_entropy_backward(logits, log_sums, labels, 0, 1); };
    });
  }

  // On one layer's parameters.
  void update() const {
    const int64_t count = sizes_.hidden * (qkv_width_ + sizes_.hidden + 3 * sizes_.mlp);
    const auto array = [&] { return values({count}, at::kFloat); };
    time("convert", 0, (4 + element_) * count,
         [&] { return [to = values({count}), from = array()] { ops::convert(to, from); }; });
    time("add_squares", 0, 4.0 * count,
         [&] { return [total = values({1}, at::kDouble), x = array()] { ops::add_squares(total, x); }; });
    const ops::AdamStep step{.learning_rate = 1e-5, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8};
    time("adamw", 0, 28.0 * count, [&] {
      return [&, weights = array(), first = array(), second = array().abs_(), gradient = array()] {
        ops::adamw(weights, first, second, gradient, step);
      };
    });
  }

  const at::ScalarType type_;
  const Sizes sizes_;
  const at::Device device_;
  const double element_;  // Bytes.
  const int64_t head_dim_;
  const int64_t qkv_width_;
  const int64_t tile_;  // Ids.
};

}  // namespace
}  // namespace shardfit

int main(int argc, char** argv) try {
  using namespace shardfit;
  if (argc != 9) return 2;
  const std::string type = argv[1];
  const auto number = [&](int index) { return std::stoi(argv[index]); };
  const Sizes sizes{number(2), number(3), number(4), number(5), number(6), number(7), number(8)};
  if (sizes.capability > 0) {
    const auto gpu = reinterpret_cast<ops::fused::Gpu* (*)()>(dlsym(RTLD_DEFAULT, "shardfit_gpu"));
    if (gpu == nullptr) return 2;
    ops::fused::install(gpu());
  }
  OpTimes(type == "fp32" ? at::kFloat : type == "bf16" ? at::kBFloat16 : at::kHalf, sizes).run();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
