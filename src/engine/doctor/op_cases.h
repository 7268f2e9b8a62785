// The calls by which each op is checked.
#pragma once

#include <random>
#include <span>
#include <vector>

#include "doctor/variants.h"
#include "ops/form.h"

namespace shardfit {

constexpr ops::AdamStep kTrialStep{.learning_rate = 0.1,
                                   .beta1 = 0.9,
                                   .beta2 = 0.95,
                                   .epsilon = 1e-8,
                                   .weight_decay = 0.1,
                                   .gradient_scale = 0.5,
                                   .step = 3};

enum class Accuracy {
  kExact,
  kFloat32,  // fp32 arithmetic, whatever the compute type.
  kCompute,
};

// One run of a case: it makes the operands, and collects the results. Two trials that differ only in `device`
// and `reference` draw the same values, all of which the compute type can hold.
class Trial {
 public:
  struct Setup {
    const Variants& variants;
    at::Device device;
    at::ScalarType compute;
    int compute_capability;
    bool reference;  // Operands of the compute type are widened to fp32.
  };
  struct Result {
    Tensor values;  // Contiguous fp64, on the CPU.
    Accuracy accuracy;
  };

  explicit Trial(const Setup& setup) : setup_(setup) {}

  const Setup& setup() const { return setup_; }
  const Variants& variants() const { return setup_.variants; }
  const std::vector<Result>& results() const { return results_; }

  // From -2 to 2.
  Tensor values(at::IntArrayRef sizes);  // Of the compute type.
  Tensor values(at::IntArrayRef sizes, at::ScalarType type);

  Tensor indices(int64_t count, int32_t below);  // May repeat.
  Tensor indices(const std::vector<int32_t>& given) const;

  void expect(const Tensor& result, Accuracy accuracy = Accuracy::kCompute);

 private:
  Setup setup_;
  std::mt19937 random_{1};
  std::vector<Result> results_;
};

struct OpCase {
  const char* op;
  void (*run)(Trial& trial, const ops::Form& form, int64_t tokens, int64_t width);
  // With neither, every job runs this op.
  bool Variants::*needed = nullptr;
  bool (*used_by)(const OpUse& job) = nullptr;
};

// Those of ops/ops.h, and then those of the lists below.
std::span<const OpCase> op_cases();

// An op that is no member of Form has its case in a file of its own. That calls the op itself, which takes the portable
// form in the trial of the reference.
std::span<const OpCase> delta_cases();
std::span<const OpCase> expert_cases();
std::span<const OpCase> packed_cases();

}  // namespace shardfit
