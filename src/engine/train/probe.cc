#include "train/probe.h"

#include <ATen/ops/aminmax.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace shardfit {
namespace {

using Kind = Finding::Kind;

// "NaN", "infinity", or null if all is finite. Unlike isfinite(), this makes no tensor of the same size.
const char* fault_in(const Tensor& values) {
  if (values.numel() == 0) return nullptr;
  const auto [least, most] = at::aminmax(values);
  const double extreme = std::abs(least.item<double>()) / 2 + std::abs(most.item<double>()) / 2;
  return std::isnan(extreme) ? "NaN" : std::isinf(extreme) ? "infinity" : nullptr;
}

}  // namespace

void Probe::start_sweep(const Batch& batch) {
  spans_.clear();
  Range tokens;
  Range targets;
  for (const int64_t row : batch.rows) {
    const RowSize size = batch.from->sizes()[row];
    tokens = {tokens.end, tokens.end + size.tokens};
    targets = {targets.end, targets.end + size.targets};
    spans_.push_back({batch.from->origin(row), tokens, targets});
  }
}

bool Probe::is_wanted(Kind kind, int64_t station) const {
  return !finding_ || Finding{.kind = kind, .station = station}.order() <= finding_->order();
}

void Probe::check_group(Kind kind, const Group& group, const Tensor& flat, Unit unit) {
  if (!is_wanted(kind, station_)) return;
  for (const Segment& segment : group.segments) {
    const char* fault = fault_in(flat.narrow(0, segment.offset, segment.elements));
    if (fault == nullptr) continue;
    finding_ = {.kind = kind, .station = station_, .tensor = segment.name, .fault = fault};
    const auto layer = std::ranges::find_if(
        layout_.layers, [unit](const LayerLayout& each) { return std::ranges::count(each.units, unit) > 0; });
    if (layer != layout_.layers.end()) finding_->tensor += fmt::format(" in layer {}", layer - layout_.layers.begin());
    for (const RowSpan& span : spans_) finding_->rows.push_back(span.origin);
    return;
  }
}

void Probe::check_rows(Way way, int64_t station, const std::string& name, const Tensor& values, Range RowSpan::*extent,
                       int64_t first) {
  const Kind kind = way == Way::kForward ? Kind::kActivation : Kind::kActivationGradient;
  if (!is_wanted(kind, station)) return;
  for (const RowSpan& span : spans_) {
    const Range own = overlap((span.*extent).shifted(-first), {0, values.size(0)});
    const char* fault = own.size() > 0 ? fault_in(values.narrow(0, own.begin, own.size())) : nullptr;
    if (fault == nullptr) continue;
    if (!finding_ || finding_->station != station) {
      finding_ = {.kind = kind, .station = station, .tensor = name, .fault = fault};
    }
    std::vector<std::string>& rows = finding_->rows;
    if (std::ranges::find(rows, span.origin) == rows.end()) rows.push_back(span.origin);
  }
}

void Probe::see_weights(Unit unit, const UnitTensors& tensors) {
  ++station_;
  if (unit.frozen >= 0) check_group(Kind::kWeight, layout_.frozen.groups[unit.frozen], tensors.frozen, unit);
  if (unit.trained >= 0) check_group(Kind::kWeight, layout_.trained.groups[unit.trained], tensors.trained, unit);
}

void Probe::see_gradient(Unit unit, const Tensor& gradient) {
  usual_.see_gradient(unit, gradient);
  ++station_;
  check_group(Kind::kWeightGradient, layout_.trained.groups[unit.trained], gradient, unit);
}

void Probe::see_tokens(Way way, const char* name, const Tensor& tokens) {
  check_rows(way, ++station_, name, tokens, &RowSpan::tokens, 0);
}

void Probe::see_targets(Way way, const char* name, const std::vector<Tensor>& targets) {
  ++station_;
  for (const Tensor& values : targets) check_rows(way, station_, name, values, &RowSpan::targets, 0);
}

const LayerWatch* Probe::watch_layer(const LayerStep& step) {
  const Way way = step.action == LayerStep::Action::kForward ? Way::kForward : Way::kBackward;
  watch_ = [this, way, layer = step.layer, first = station_ + 1](int station, const char* name, const Tensor& values,
                                                                 int64_t first_token) {
    check_rows(way, first + station, fmt::format("{} of layer {}", name, layer), values, &RowSpan::tokens, first_token);
  };
  station_ += kStationsOfALayer;
  return &watch_;
}

}  // namespace shardfit
