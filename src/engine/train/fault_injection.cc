#include "train/fault_injection.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace shardfit {
namespace {

class InfiniteGradient : public Observer {
 public:
  InfiniteGradient(int group, int64_t offset, Range steps) : group_(group), offset_(offset), steps_(steps) {}

  void start_step(int64_t step) override { is_due_ = step >= steps_.begin && step < steps_.end; }
  void see_gradient(Unit unit, const Tensor& gradient) override {
    if (is_due_ && unit.trained == group_) gradient.narrow(0, offset_, 1).fill_(INFINITY);
  }

 private:
  int group_;
  int64_t offset_;
  Range steps_;
  bool is_due_ = false;
};

}  // namespace

std::unique_ptr<Observer> observer_from_environment(const ModelLayout& layout, int rank) {
  constexpr const char* kVariable = "SHARDFIT_INFINITE_GRADIENT";
  std::vector<std::string> fields = split_list(environment(kVariable).value_or(""));
  if (fields.empty()) return std::make_unique<Observer>();
  fields.resize(4);
  const auto chosen_rank = parse_integer(fields[1]);
  const auto first = parse_integer(fields[2]);
  const auto last = parse_integer(fields[3]);
  const std::vector<Group>& groups = layout.trained.groups;
  for (int group = 0; group < std::ssize(groups) && chosen_rank && first && last; ++group) {
    const auto segment = std::ranges::find(groups[group].segments, fields[0], &Segment::name);
    if (segment == groups[group].segments.end()) continue;
    if (*chosen_rank != rank) return std::make_unique<Observer>();
    log_warning(fmt::format("{} is set, so steps {} to {} are made to fail.", kVariable, *first, *last));
    return std::make_unique<InfiniteGradient>(group, segment->offset, Range{*first, *last + 1});
  }
  throw UserError(
      fmt::format("{}: expected a trained tensor's name, a rank, a first and a last step, with commas between them. "
                  "Unset it, unless this is a test.",
                  kVariable));
}

}  // namespace shardfit
