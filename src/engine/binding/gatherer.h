// Whole bundles in the compute type, for as long as Python holds them.
//
// Each parameter has one storage for life, which is pointed at wherever its bundle lies, and at nothing in between. So
// the views that autograd saves in a forward are right again in the backward, and keep no memory alive meanwhile.
//
// A bundle stays in its buffer until another needs that. All ranks make the same calls, and so gather alike.
#pragma once

#include <list>
#include <map>
#include <vector>

#include "binding/module_state.h"

namespace shardfit {

class Gatherer {
 public:
  explicit Gatherer(ModuleState& state);

  // Flat, and counted over all bundles. They may be used while their bundle is held.
  const std::vector<Tensor>& parameters() const { return parameters_; }

  Bytes planned_memory() const;

  // The caller's stream waits for the bundle. Holds are not counted.
  void hold(int bundle);
  void release(int bundle);  // Its last use is queued on the caller's stream.

  // Starts to gather these, in place of those of the last call.
  void prefetch(const std::vector<int64_t>& bundles);

  // After its masters have changed.
  void refresh(int bundle);

  // Around a move of the weights. Neither is a collective.
  void let_go_of_weights();
  void find_weights();

 private:
  struct Buffer {
    Tensor values;
    Event ready;  // Filled, and no longer read for an earlier bundle.
    int bundle = -1;
    bool awaited = false;
  };
  // Buffers for bundles of a like size, the least recently used first.
  struct Shelf {
    int64_t elements = 0;
    int64_t bundles = 0;
    std::list<Buffer> buffers;
  };
  struct Member {
    Shelf* shelf = nullptr;
    Buffer* buffer = nullptr;
    bool held = false;
  };

  const Bundle& described(int bundle) const { return state_.layout().bundles[bundle]; }
  bool is_free(const Buffer& buffer) const;
  std::optional<Lease> resident(int bundle);
  Buffer& gathered(int bundle);
  void fill(Buffer& buffer);
  void vacate(Buffer& buffer);
  void point_at(int bundle, const Tensor& whole);

  ModuleState& state_;
  const DType type_;
  std::map<std::pair<bool, int>, Shelf> shelves_;  // By `trained`, and the logarithm of the size.
  std::vector<Member> members_;
  std::vector<Tensor> parameters_;
};

}  // namespace shardfit
