// A switch for tests. SHARDFIT_INFINITE_GRADIENT=TENSOR,RANK,FIRST,LAST makes one element of that tensor's gradient
// infinite, on that rank, in the steps from FIRST to LAST.
#pragma once

#include "train/unit_runner.h"

namespace shardfit {

class FaultInjection {
 public:
  FaultInjection(const ModelLayout& layout, int rank);  // Throws UserError if the variable is malformed.

  UnitRunner::Element poisoned_in(int64_t step) const {
    return step >= first_step_ && step <= last_step_ ? element_ : UnitRunner::Element{};
  }

 private:
  UnitRunner::Element element_;
  int64_t first_step_ = 0;  // Steps count from 1.
  int64_t last_step_ = 0;
};

}  // namespace shardfit
