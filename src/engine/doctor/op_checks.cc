#include "doctor/op_checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "doctor/op_cases.h"
#include "ops/dispatch.h"
#include "ops/portable.h"

namespace shardfit {
namespace {

struct Size {
  int64_t tokens;
  int64_t width;
};

// Eight roundings of a 16-bit type. In fp32 the order of long sums, and each form's own exponential, count for more.
double limit_of(Accuracy accuracy, DType compute) {
  if (accuracy == Accuracy::kExact) return 0;
  if (accuracy == Accuracy::kFloat32 || compute == DType::kFloat32) return 2e-5;
  return compute == DType::kBFloat16 ? 0x1p-5 : 0x1p-8;
}

double difference(const Tensor& actual, const Tensor& expected) {
  const std::span got(actual.const_data_ptr<double>(), actual.numel());
  const std::span wanted(expected.const_data_ptr<double>(), expected.numel());
  double largest = std::numeric_limits<double>::min();
  double worst = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const double off = std::abs(got[i] - wanted[i]);
    if (!std::isfinite(off)) return std::numeric_limits<double>::infinity();
    largest = std::max(largest, std::abs(wanted[i]));
    worst = std::max(worst, off);
  }
  return worst / largest;
}

void compare(const Trial& tested, const Trial& reference, Size size, OpCheck& check) {
  for (std::size_t i = 0; i < reference.results().size() && check.passed(); ++i) {
    const double error = difference(tested.results().at(i).values, reference.results()[i].values);
    const double limit = limit_of(reference.results()[i].accuracy, check.type);
    if (error > limit || (limit > 0 && error * check.limit >= check.error * limit)) {
      check.error = error;
      check.limit = limit;
    }
    if (error <= limit) continue;
    const std::string how =
        std::isfinite(error)
            ? fmt::format("is off by {:.2g} of its largest value, where {:.2g} is allowed", error, limit)
            : "is not finite";
    check.failure = fmt::format("result {} at {} x {} {}", i + 1, size.tokens, size.width, how);
  }
}

std::vector<OpCheck> run_cases(const Variants& variants, const OpUse* job, at::Device device, DType compute,
                               int compute_capability, Thoroughness thoroughness, const ops::Form& form) {
  std::vector<Size> sizes = {{37, 131}, {70, 320}};
  if (thoroughness == Thoroughness::kFull) sizes.push_back({270, 520});
  std::vector<OpCheck> checks;
  for (const auto& [op, run, needed, used_by] : op_cases()) {
    if (needed != nullptr && !(variants.*needed)) continue;
    if (job != nullptr && used_by != nullptr && !used_by(*job)) continue;
    OpCheck& check = checks.emplace_back(OpCheck{.op = op, .type = compute});
    try {
      for (const Size size : sizes) {
        Trial tested({variants, device, scalar_type(compute), compute_capability, /*reference=*/false});
        Trial reference({variants, at::kCPU, scalar_type(compute), 0, /*reference=*/true});
        run(tested, form, size.tokens, size.width);
        const ops::PortableScope portable;
        run(reference, ops::portable::kForm, size.tokens, size.width);
        compare(tested, reference, size, check);
      }
    } catch (const c10::Error& error) {
      check.failure = error.what_without_backtrace();
    } catch (const std::exception& error) {
      check.failure = error.what();
    }
  }
  return checks;
}

}  // namespace

const ops::Form& dispatching_form() {
  static const ops::Form form{.matmul = ops::matmul,
                              .add_bias = ops::add_bias,
                              .bias_backward = ops::bias_backward,
                              .norm = ops::norm,
                              .norm_backward = ops::norm_backward,
                              .rotary = ops::rotary,
                              .norm_and_rotate = ops::norm_and_rotate,
                              .norm_and_rotate_backward = ops::norm_and_rotate_backward,
                              .activate = ops::activate,
                              .activate_backward = ops::activate_backward,
                              .dropout = ops::dropout,
                              .attention = ops::attention,
                              .attention_backward = ops::attention_backward,
                              .copy_rows = ops::copy_rows,
                              .add_rows = ops::add_rows,
                              .cross_entropy_tile = ops::cross_entropy_tile,
                              .cross_entropy_backward = ops::cross_entropy_backward,
                              .soft_cap = ops::soft_cap,
                              .convert = ops::convert,
                              .accumulate = ops::accumulate,
                              .add_squares = ops::add_squares,
                              .adamw = ops::adamw,
                              .norm_and_copy = ops::norm_and_copy,
                              .adamw_and_cast = ops::adamw_and_cast};
  return form;
}

std::vector<OpCheck> check_ops(at::Device device, DType compute, int compute_capability, Thoroughness thoroughness,
                               const ops::Form& form) {
  return run_cases(all_variants(compute), nullptr, device, compute, compute_capability, thoroughness, form);
}

std::vector<OpCheck> check_ops_of(const OpUse& job, at::Device device, int compute_capability, const ops::Form& form) {
  return run_cases(variants_of(job), &job, device, job.compute, compute_capability, Thoroughness::kShort, form);
}

}  // namespace shardfit
