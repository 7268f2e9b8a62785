#include "train/router_load.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "device/pinned.h"
#include "plan/buffers.h"

namespace shardfit {

RouterLoad::RouterLoad(const RankContext& context, const ModelLayout& layout)
    : context_(context), weight_(layout.router_loss), experts_(layout.experts) {
  if (experts_ == 0) return;
  const int64_t layers = std::ssize(layout.layers);
  for (const LayerLayout& layer : layout.layers) picks_ = std::max(picks_, layer.block.picks);
  const int64_t elements = router_sums(layout, context.collectives.size());
  const Tensor all = context.memory.buffer("router_load", at::kFloat);
  sums_ = all.narrow(0, 0, elements);
  received_ = all.narrow(0, elements, elements);
  on_host_ = context.memory.buffer("router_load", at::kFloat, Tier::kHost).narrow(0, 0, elements);
  tally_.picks = matrix_at(sums_, 0, layers, experts_);
  tally_.scores = sums_.narrow(0, layers * experts_, experts_);
  if (weight_ > 0) tally_.d_scores = all.narrow(0, 2 * elements, experts_);
}

void RouterLoad::start_step(const DealtStep& dealt, Sweeper& sweeper) {
  if (experts_ == 0) return;
  shared_ = false;
  gradient_scale_ = dealt.gradient_scale;
  context_.streams.compute.run({}, [this] { sums_.zero_(); });
  if (weight_ == 0) return;
  for (const Deal& deal : dealt.deals) {
    const int64_t first_backward = &deal == dealt.deals.data() ? deal.rounds().front().end - 1 : -1;
    for (int64_t sweep = 0; sweep < deal.sweeps(); ++sweep) {
      if (sweep != first_backward)
        count([&] { sweeper.forward(deal.rows, deal.own[sweep], {}, /*for_backward=*/false); });
    }
  }
}

Swept RouterLoad::before_backward(const std::function<Swept()>& forward) {
  if (experts_ == 0 || shared_) return forward();
  Swept swept;
  count([&] { swept = forward(); });
  if (weight_ > 0) share();
  return swept;
}

void RouterLoad::finish_step() {
  if (experts_ > 0 && !shared_) share();
}

void RouterLoad::count(const std::function<void()>& forward) {
  context_.streams.compute.run({}, [this] { tally_.counting = true; });
  forward();
  context_.streams.compute.run({}, [this] { tally_.counting = false; });
}

// The host does not wait for it.
void RouterLoad::share() {
  Streams& streams = context_.streams;
  const Event summed = streams.exchange.run({Phase::kWaitingForRanks, "share the routers' load"},
                                            streams.compute.run({}, [] {}), [this] {
                                              if (context_.collectives.size() > 1)
                                                context_.collectives.all_reduce(sums_, received_);
                                              copy_pinned(on_host_, sums_);
                                            });
  shared_ = true;
  if (weight_ == 0) return;
  streams.compute.run(summed, [this, factor = gradient_scale_ * weight_ * static_cast<double>(experts_)] {
    const Tensor routed = tally_.picks.sum().div_(picks_);
    tally_.d_scores.copy_(tally_.picks.sum(0).div_(routed).div_(routed).mul_(factor));
  });
}

double RouterLoad::report(Metrics& metrics) const {
  if (experts_ == 0) return 0;
  const float* picks = on_host_.const_data_ptr<float>();
  const float* scores = picks + tally_.picks.numel();
  double layers = 0;  // That have experts.
  double routed = 0;
  double imbalance = 0;
  double idle = 0;
  double products = 0;
  for (; picks != scores; picks += experts_) {
    const std::span layer(picks, experts_);
    const double total = std::accumulate(layer.begin(), layer.end(), 0.0);
    if (total == 0) continue;
    ++layers;
    routed += total / static_cast<double>(picks_);
    imbalance += std::ranges::max(layer) * static_cast<double>(experts_) / total;
    idle += static_cast<double>(std::ranges::count(layer, 0.0F)) / static_cast<double>(experts_);
    products = std::inner_product(layer.begin(), layer.end(), scores, products);
  }
  if (layers == 0) return 0;
  metrics["expert_imbalance"] = imbalance / layers;
  metrics["idle_experts"] = idle / layers;
  if (weight_ == 0) return 0;
  return weight_ * (metrics["aux_loss"] = static_cast<double>(experts_) * products / (routed * routed));
}

}  // namespace shardfit
