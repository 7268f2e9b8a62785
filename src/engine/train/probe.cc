#include "train/probe.h"

#include <ATen/ops/aminmax.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace shardfit {
namespace {

using Kind = Finding::Kind;

constexpr int64_t kStationsOfALayer = 16;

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
    const auto layer = std::ranges::find(layout_.layers, unit, &LayerLayout::unit);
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

void Probe::run_layer(const Layer& layer, const Batch& batch, const UnitTensors& unit) {
  const bool backward = layer.way == Way::kBackward;
  const UnitTensors ready = unit.ready_to_add();
  Batch single = batch;
  for (const Batch::Pass& pass : batch.passes) {
    single.passes = {pass};
    layer.run(single, ready);
    auto tensors = layer.decoder.inner_tensors(pass, layer.index, ready, backward);
    tensors.emplace_back(backward ? "the input" : "the output", pass.rows_of(layer.y));
    SHARDFIT_ASSERT(std::ssize(tensors) <= kStationsOfALayer);
    int64_t station = station_;
    for (const auto& [name, values] : tensors) {
      check_rows(layer.way, ++station, fmt::format("{} of layer {}", name, layer.index), values, &RowSpan::tokens,
                 pass.first_token);
    }
  }
  station_ += kStationsOfALayer;
}

}  // namespace shardfit
