#include "objectives/head_runner.h"

namespace shardfit {

std::vector<Unit> HeadRunner::units(bool for_backward) const {
  std::vector<Unit> all{layout_.final_norm};
  for (int way = 0; way < (for_backward ? 2 : 1); ++way) {
    for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) all.push_back(layout_.tiles[tile].head);
  }
  if (for_backward) all.push_back(layout_.final_norm);
  return all;
}

void HeadRunner::forward(const Swept& swept) {
  constexpr Observer::Way kWay = Observer::Way::kForward;
  compute_.set_activity({Phase::kForward, "head"});
  units_.forward(layout_.final_norm, {}, [this, swept](const UnitTensors& unit) {
    head_.start(*swept.batch, unit, swept.x);
    units_.observer().see_targets(kWay, "the final norm's output", {head_.normed(*swept.batch)});
  });
  for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
    units_.forward(layout_.tiles[tile].head, {}, [this, batch = swept.batch, tile](const UnitTensors& unit) {
      head_.forward(*batch, tile, unit.only());
      if (tile + 1 < layout_.output_tiles) return;
      units_.observer().see_targets(kWay, "the logits", {head_.log_sums(*batch), head_.picked(*batch)});
    });
  }
}

void HeadRunner::backward(const Swept& swept, double scale, bool last, const Event& after) {
  constexpr Observer::Way kWay = Observer::Way::kBackward;
  compute_.set_activity({Phase::kBackward, "head backward"});
  for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
    const VocabularyTile& ids = layout_.tiles[tile];
    const bool tied = ids.head == ids.embedding;  // Then the look-up's gradient is still to come.
    units_.backward_into_blank(ids.head, last && !tied, after,
                               [this, batch = swept.batch, tile, scale](const UnitTensors& unit) {
                                 head_.backward(*batch, tile, unit, scale);
                                 units_.observer().see_targets(kWay, "the logits", {head_.normed_gradient(*batch)});
                               });
  }
  units_.backward(layout_.final_norm, last, after, [this, swept](const UnitTensors& unit) {
    head_.finish(*swept.batch, unit, swept.x);
    units_.observer().see_tokens(kWay, "the final norm's input", swept.x);
  });
}

}  // namespace shardfit
