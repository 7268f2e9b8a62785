#include "objectives/head_runner.h"

#include "device/pinned.h"

namespace shardfit {

HeadRunner::HeadRunner(const RankContext& rank, const ModelContext& model, UnitRunner& units)
    : streams_(rank.streams),
      layout_(model.layout),
      units_(units),
      head_(model),
      host_sums_(rank.memory.buffer("target_sums", at::kFloat, Tier::kHost)) {}

std::vector<Unit> HeadRunner::units(bool for_backward) const {
  std::vector<Unit> all{layout_.final_norm};
  for (int way = 0; way < (for_backward ? 2 : 1); ++way) {
    for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) all.push_back(layout_.tiles[tile].head);
    if (layout_.score) all.push_back(*layout_.score);
  }
  if (for_backward) all.push_back(layout_.final_norm);
  return all;
}

void HeadRunner::forward(const Swept& swept) {
  constexpr Observer::Way kWay = Observer::Way::kForward;
  streams_.compute.set_activity({Phase::kForward, "head"});
  units_.forward(layout_.final_norm, {}, [this, swept](const UnitTensors& unit) {
    head_.start(*swept.batch, unit, swept.x);
    units_.observer().see_targets(kWay, "the final norm's output", {head_.normed(*swept.batch)});
  });
  for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
    units_.forward(layout_.tiles[tile].head, {}, [this, batch = swept.batch, tile](const UnitTensors& unit) {
      head_.forward(*batch, tile, unit.only());
      if (tile + 1 < layout_.output_tiles) return;
      units_.observer().see_targets(kWay, "the logits",
                                    {head_.sums(*batch)[Head::kLogSum], head_.sums(*batch)[Head::kPicked]});
    });
  }
  if (!layout_.score) return;
  units_.forward(*layout_.score, {}, [this, batch = swept.batch](const UnitTensors& unit) {
    head_.score(*batch, unit);
    units_.observer().see_targets(kWay, "the score", {head_.sums(*batch)[Head::kPicked]});
  });
}

// Both copies are on the compute stream, which orders them with the head's kernels and with each other.
void HeadRunner::judge(const SharedBatch& batch, std::function<void(const TargetScores&)> task) {
  const Tensor host = on_host(*batch);
  const Event copied = streams_.compute.run(judged_, [this, batch, host] {
    copy_pinned(host.narrow(0, 0, Head::kWeight), head_.sums(*batch).narrow(0, 0, Head::kWeight));
  });
  judged_ = streams_.host.run({Phase::kForward, "loss"}, copied, [host, task = std::move(task)] {
    const auto row = [&host](Head::Sum sum) { return host[sum].data_ptr<float>(); };
    task({row(Head::kLogSum), row(Head::kPicked), row(Head::kRival), row(Head::kTotal), row(Head::kWeight)});
  });
}

void HeadRunner::backward_with_weights(const Swept& swept, double scale, bool last) {
  streams_.compute.run(judged_, [this, batch = swept.batch] {
    copy_pinned(head_.sums(*batch)[Head::kWeight], on_host(*batch)[Head::kWeight]);
  });
  queue_backward(swept, scale, /*is_weighted=*/true, last, {});
}

void HeadRunner::queue_backward(const Swept& swept, double scale, bool is_weighted, bool last, const Event& after) {
  constexpr Observer::Way kWay = Observer::Way::kBackward;
  streams_.compute.set_activity({Phase::kBackward, "head backward"});
  for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
    const VocabularyTile& ids = layout_.tiles[tile];
    const bool tied = ids.head == ids.embedding;  // Then the look-up's gradient is still to come.
    units_.backward_into_blank(ids.head, last && !tied, after,
                               [this, batch = swept.batch, tile, scale, is_weighted](const UnitTensors& unit) {
                                 head_.backward(*batch, tile, unit, scale, is_weighted);
                                 units_.observer().see_targets(kWay, "the logits", {head_.normed_gradient(*batch)});
                               });
  }
  if (layout_.score) {
    units_.backward(*layout_.score, last, after, [this, batch = swept.batch, scale](const UnitTensors& unit) {
      head_.score_backward(*batch, unit, scale);
    });
  }
  units_.backward(layout_.final_norm, last, after, [this, swept](const UnitTensors& unit) {
    head_.finish(*swept.batch, unit, swept.x);
    units_.observer().see_tokens(kWay, "the final norm's input", swept.x);
  });
}

}  // namespace shardfit
