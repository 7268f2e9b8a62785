// Watches a step that is run again, for the first tensor that is not finite. Each look waits for the device.
//
// Each call is one station, and a layer has one for each of its tensors. All ranks pass the same stations, so their
// findings can be compared.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sweep/observer.h"
#include "train/finding.h"

namespace shardfit {

class Probe : public Observer {
 public:
  // `usual` goes on seeing the gradients, and first, since it may be what spoils them.
  Probe(const ModelLayout& layout, Observer& usual) : layout_(layout), usual_(usual) {}

  void start_sweep(const Batch& batch) override;
  void see_weights(Unit unit, const UnitTensors& tensors) override;
  void see_gradient(Unit unit, const Tensor& gradient) override;
  void see_tokens(Way way, const char* name, const Tensor& tokens) override;
  void see_targets(Way way, const char* name, const std::vector<Tensor>& targets) override;
  const LayerWatch* watch_layer(const LayerStep& step) override;

  // The first of the forward, if there is one: its gradients are then beside the point. Otherwise the first.
  const std::optional<Finding>& finding() const { return finding_; }

 private:
  // Where a row lies among the tokens of its sweep, and among the targets.
  struct RowSpan {
    std::string origin;
    Range tokens;
    Range targets;
  };

  bool is_wanted(Finding::Kind kind, int64_t station) const;
  void check_group(Finding::Kind kind, const Group& group, const Tensor& flat, Unit unit);
  void check_rows(Way way, int64_t station, const std::string& name, const Tensor& values, Range RowSpan::*extent,
                  int64_t first);

  const ModelLayout& layout_;
  Observer& usual_;
  std::vector<RowSpan> spans_;
  int64_t station_ = 0;
  LayerWatch watch_;
  std::optional<Finding> finding_;
};

}  // namespace shardfit
