// Every op as a job would run it, against its portable form in fp32 on the CPU, on the same seeded operands.
#pragma once

#include <string>
#include <vector>

#include "ops/form.h"
#include "platform/platform.h"

namespace shardfit {

enum class Thoroughness {
  kShort,  // Widths of 131 and 320, in a few MiB.
  kFull,   // Also sizes that are split among threads and blocks.
};

struct OpCheck {
  std::string op;  // Its name in ops/ops.h.
  DType type = DType::kFloat32;
  // Of the result that came nearest to its limit: the largest difference, as a share of the largest expected value.
  double error = 0;
  double limit = 0;
  std::string failure;  // Empty if it passed.

  bool passed() const { return failure.empty(); }
};

// The functions of ops/ops.h, which pick a form by where their operands lie.
const ops::Form& dispatching_form();

// One result for each op. Runs on the calling thread, and waits for the device.
std::vector<OpCheck> check_ops(at::Device device, DType compute, int compute_capability, Thoroughness thoroughness,
                               const ops::Form& form = dispatching_form());

// The short check, of only those ops and variants that the job uses, and with its own shape of attention.
std::vector<OpCheck> check_ops_of(const OpUse& job, at::Device device, int compute_capability,
                                  const ops::Form& form = dispatching_form());

}  // namespace shardfit
