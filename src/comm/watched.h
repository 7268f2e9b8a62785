// Collectives that a Watch counts, so that it can tell which rank the others are waiting for.
#pragma once

#include <memory>

#include "comm/collectives.h"
#include "launch/watch.h"

namespace shardfit {

class WatchedCollectives : public Collectives {
 public:
  WatchedCollectives(std::unique_ptr<Collectives> inner, Watch& watch)
      : Collectives(inner->rank(), inner->size()), inner_(std::move(inner)), watch_(watch) {}

  void all_gather(const Tensor& whole) override {
    watch_.count_exchange();
    inner_->all_gather(whole);
  }

  void reduce_scatter(const Tensor& whole, const Tensor& scratch) override {
    watch_.count_exchange();
    inner_->reduce_scatter(whole, scratch);
  }

 private:
  std::unique_ptr<Collectives> inner_;
  Watch& watch_;
};

}  // namespace shardfit
