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

  void all_reduce(const Tensor& whole, const Tensor& scratch) override {
    watch_.count_exchange();
    inner_->all_reduce(whole, scratch);
  }

  // All teams make the same calls, so the counts of any two ranks still compare.
  std::unique_ptr<Collectives> split(const Team& team) override {
    watch_.count_exchange();
    return std::make_unique<WatchedCollectives>(inner_->split(team), watch_);
  }

  Tensor share_memory(Bytes size, const std::vector<Range>& own) override {
    watch_.count_exchange();
    return inner_->share_memory(size, own);
  }

 private:
  std::unique_ptr<Collectives> inner_;
  Watch& watch_;
};

}  // namespace shardfit
