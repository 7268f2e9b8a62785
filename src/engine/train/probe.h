// Watches a step that is run again, for the first tensor that is not finite. Each check waits for the device, so no
// normal step has a probe.
//
// Checks run on the compute stream. All ranks pass the same stations in the same order, whatever rows they have, so
// their findings can be compared.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model/batch.h"
#include "train/finding.h"

namespace shardfit {

class Probe {
 public:
  enum class Way { kForward, kBackward };
  using NamedTensors = std::vector<std::pair<const char*, Tensor>>;

  // Where a row lies among the tokens of its sweep, and among the targets.
  struct RowSpan {
    std::string origin;
    Range tokens;
    Range targets;
  };
  static std::vector<RowSpan> spans_of(const RowsInPlay& rows, const SweepRows& sweep);

  explicit Probe(const ModelLayout& layout) : layout_(layout) {}

  void start_sweep(std::vector<RowSpan> spans) { spans_ = std::move(spans); }

  // Each of these is one station. In a backward the tensors are gradients, and `name` says of what.
  void check_weights(Unit unit, const UnitTensors& tensors);
  void check_gradient(Unit unit, const Tensor& gradient);
  void check_tokens(Way way, const char* name, const Tensor& tokens);                 // [tokens, ...]
  void check_targets(Way way, const char* name, const std::vector<Tensor>& targets);  // Each [targets, ...]

  // A layer has a station for each of its tensors, which every pass visits.
  void enter_layer(int64_t layer);
  void check_pass(Way way, const NamedTensors& tensors, int64_t first_token);  // Each [pass tokens, ...]

  // The first of the forward, if there is one: its gradients are then beside the point. Otherwise the first.
  const std::optional<Finding>& finding() const { return finding_; }

 private:
  bool is_wanted(Finding::Kind kind, int64_t station) const;
  void check_group(Finding::Kind kind, const Group& group, const Tensor& flat, Unit unit);
  void check_rows(Way way, int64_t station, const std::string& name, const Tensor& values, Range RowSpan::*extent,
                  int64_t first);

  const ModelLayout& layout_;
  std::vector<RowSpan> spans_;
  int64_t station_ = 0;
  int64_t layer_ = 0;
  std::optional<Finding> finding_;
};

}  // namespace shardfit
