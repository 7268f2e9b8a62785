// Runs one test body on every form of the ops and in every type, against an fp64 reference and the portable form.
// The forms on CUDA are among them if there is a GPU and the program is started with libshardfit_cuda.so in LD_PRELOAD.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/scratch.h"
#include "ops/form.h"
#include "ops/fused.h"
#include "ops/kernels.h"

namespace shardfit::ops::test {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

using Tensors = std::vector<Tensor>;

struct Variant {
  // An instruction set; "portable"; "emulated", which is the fused form on the CPU; "cuda_portable" or "cuda_fused".
  std::string form;
  DType type;
};

inline std::ostream& operator<<(std::ostream& out, const Variant& variant) {
  return out << variant.form << '_' << name_of(variant.type);
}

fused::Gpu* emulated_gpu();

// Null without a GPU, or without the module.
inline fused::Gpu* real_gpu() {
  void* entry = dlsym(RTLD_DEFAULT, "shardfit_gpu");
  return entry != nullptr && at::hasCUDA() ? reinterpret_cast<fused::Gpu* (*)()>(entry)() : nullptr;
}

inline std::vector<Variant> variants(std::initializer_list<DType> types = {DType::kFloat32, DType::kBFloat16,
                                                                           DType::kFloat16}) {
  std::vector<std::string> forms{"portable", "emulated"};
  for (const std::string_view set : kernels::instruction_sets()) forms.emplace_back(set);
  if (at::hasCUDA()) forms.emplace_back("cuda_portable");
  if (real_gpu() != nullptr) forms.emplace_back("cuda_fused");
  std::vector<Variant> all;
  for (const std::string& form : forms) {
    for (const DType type : types) all.push_back({form, type});
  }
  return all;
}

// An error allowed on top of fp32's own, counted in roundings to the result's type.
struct Roundings {
  double of_each = 1;     // Relative to the element.
  double of_largest = 0;  // Relative to the largest element: for sums of rounded terms.
};

inline testing::AssertionResult is_close(const Tensor& got, const Tensor& want, Roundings allowed = {}) {
  if (got.sizes() != want.sizes()) return testing::AssertionFailure() << "the shapes differ";
  if (got.numel() == 0) return testing::AssertionSuccess();
  const at::ScalarType type = got.scalar_type();
  const double rounding = type == at::kBFloat16 ? 0x1p-8 : type == at::kHalf ? 0x1p-11 : 0x1p-24;
  const Tensor exact = want.detach().cpu().to(at::kDouble);
  const double largest = std::max(exact.abs().max().item<double>(), 1.0);
  const Tensor limit = exact.abs() * (rounding * allowed.of_each) + largest * (4e-6 + rounding * allowed.of_largest);
  const double worst = ((got.cpu().to(at::kDouble) - exact).abs() / limit).max().item<double>();
  if (worst <= 1) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the error is " << worst << " times the limit";
}

inline bool all_finite(const Tensor& x) { return x.isfinite().all().item<bool>(); }

// An fp64 copy that collects a gradient.
inline Tensor leaf(const Tensor& x) { return x.to(at::kDouble, false, true).requires_grad_(); }

inline Tensor random_keys(int64_t tokens) { return at::randint(-0x80000000L, 0x80000000L, {tokens}, at::kInt); }

// What dropout multiplies by, one element at a time: fp64 [T,columns]. With a head, that of its attention.
inline Tensor dropout_mask(const Dropout& dropout, int64_t columns, std::optional<int32_t> head = {}) {
  Tensor mask = at::zeros({dropout.keys.numel(), columns}, at::kDouble);
  auto* factor = mask.data_ptr<double>();
  for (int64_t token = 0; token < mask.size(0); ++token) {
    const int32_t of_token = draw(dropout.keys.data_ptr<int32_t>()[token], site_index(dropout.site));
    const int32_t seed = head ? draw(of_token, *head) : of_token;
    for (int32_t column = 0; column < columns; ++column) {
      *factor++ = draw(seed, column) * 0x1p-32 + 0.5 < dropout.probability ? 0 : 1 / (1 - dropout.probability);
    }
  }
  return mask;
}

class OpTest : public testing::TestWithParam<Variant> {
 protected:
  void SetUp() override {
    at::manual_seed(1);
    at::set_num_threads(2);
    use(GetParam().form);
  }

  void TearDown() override {
    for (const Tensor& guard : guards_) EXPECT_TRUE(guard.eq(kGuard).all().item<bool>()) << "a write out of bounds";
    use(std::string(kernels::instruction_sets().front()));
  }

  static at::ScalarType type() { return scalar_type(GetParam().type); }
  static Tensor random(at::IntArrayRef sizes, double deviation = 1) {
    return (at::randn(sizes) * deviation).to(type());
  }

  // A copy on the device under test, between two guards. For the CPU's own forms it is aligned to its element only.
  Tensor place(const Tensor& x) {
    const int64_t margin = device_.is_cpu() && fused::form_on(device_) == nullptr ? 17 : 128;
    const Tensor memory = at::full({x.numel() + 2 * margin}, kGuard, x.options().device(device_));
    guards_.push_back(memory.narrow(0, 0, margin));
    guards_.push_back(memory.narrow(0, margin + x.numel(), margin));
    return memory.narrow(0, margin, x.numel()).view(x.sizes()).copy_(x);
  }

  // For a result that must not depend on what was there.
  Tensor garbage(at::IntArrayRef sizes, at::ScalarType of = type()) { return place(at::full(sizes, kNaN, of)); }

  // `run` places its operands, calls ops and returns their results.
  void expect_results(const std::function<Tensors()>& run, const Tensors& reference, Roundings allowed = {}) {
    const Tensors got = run();
    use("portable");
    const Tensors portable = run();
    use(GetParam().form);
    ASSERT_EQ(got.size(), reference.size());
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(is_close(got[i], reference[i], allowed)) << "result " << i << " against fp64";
      EXPECT_TRUE(is_close(got[i], portable[i], {2 * allowed.of_each, 2 * allowed.of_largest}))
          << "result " << i << " against the portable form";
    }
  }

  void use(const std::string& form) {
    device_ = form.starts_with("cuda") ? at::kCUDA : at::kCPU;
    use_portable_form_on_cpu(form == "portable");
    fused::install(form == "emulated" ? emulated_gpu() : form == "cuda_fused" ? real_gpu() : nullptr);
    if (device_.is_cpu() && form != "portable" && form != "emulated") kernels::use_instruction_set(form);
  }

 private:
  static constexpr int kGuard = 77;

  at::Device device_ = at::kCPU;
  Tensors guards_;
};

}  // namespace shardfit::ops::test
