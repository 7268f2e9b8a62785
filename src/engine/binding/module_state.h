// One rank's share of a module's weights, gradients and moments, in the tiers that its plan chooses.
//
// Each kind of state has its own memory, so that it can be taken late, and placed again without the other ranks.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "binding/bundles.h"
#include "binding/session.h"
#include "zero/optimizer.h"

namespace shardfit {

// Python has both of these lists too.
enum class StateKind { kMasters, kFrozen, kGradients, kMoments };
enum class ArrayName { kMasters, kFrozen, kGradients, kFirstMoments, kSecondMoments };

class ModuleState {
 public:
  struct Settings {
    int stage = 0;
    DType compute = DType::kFloat32;
    Path offload_folder;
  };

  ModuleState(Session& session, std::vector<Bundle> bundles, const Settings& settings);

  Session& session() const { return session_; }
  const BundleLayout& layout() const { return layout_; }
  const Sharding& sharding(bool trained) const { return trained ? trained_sharding_ : frozen_sharding_; }
  Weights& weights(bool trained);

  int64_t elements(StateKind kind) const;
  std::vector<BufferRequest> buffers(StateKind kind, const Spread& spread) const;
  Bytes staging() const;  // Host memory, whatever is placed.

  // Takes the memory, zeroed, or moves the state into it. The old memory goes before the new is taken, and meanwhile
  // the state is parked in RAM or on disk. No view of it may be left.
  void place(StateKind kind, const Spread& spread, Tier parking);

  // Adds `factor` times each gradient to this step's sum, on the caller's stream. An undefined one counts as zeros.
  // From stage 2 on this is a collective.
  void add_gradients(const Bundle& bundle, const std::vector<Tensor>& values, double factor);

  // A collective, which completes the step's gradient and waits for all work. The result is this rank's part of the
  // squared norm of the sum over all ranks.
  double finish_gradients(bool is_averaged);

  // A collective, in stage 0. Makes every rank's gradient the mean of all, to which more may then be added.
  void average_gradients();
  std::vector<Tensor> gradient_views();  // Flat, of the trained parameters. None if any is offloaded.

  void forget_gradients();

  // A collective, after finish_gradients(). One step for each parameter; see Optimizer::update().
  void update(const std::vector<ops::AdamStep>& steps);

  // These wait for all work, and take or give device tensors of the array's type.
  Tensor share(ArrayName name, int group);
  void set_share(ArrayName name, int group, const Tensor& values);
  Tensor whole(ArrayName name, int group);  // A collective. Gradients are summed over the ranks.

  // Lends this rank's elements `range` of a group to `action`, in host memory, a chunk at a time.
  void visit(ArrayName name, int group, Range range, Mover::Access access,
             const std::function<void(Range chunk, const Tensor& values)>& action);

  // After its masters were written. Below stage 3 this is a collective.
  void publish(const Bundle& bundle);

 private:
  struct Located {
    const TieredArray& array;
    Range owned;
  };

  const Placement& placement() const { return trained_sharding_.placement(); }
  bool reduces_at_once() const { return !placement().whole_gradients(); }
  std::unique_ptr<Memory>& memory(StateKind kind) { return memories_.at(static_cast<int>(kind)); }
  RankContext context(StateKind kind);
  Located locate(ArrayName name, int group);
  Gradients& gradients();
  Optimizer& optimizer();
  void copy(const TieredArray& to, const TieredArray& from);
  void attach(StateKind kind);
  void add_squares_of(int group, const Event& after);

  Session& session_;
  const Settings settings_;
  const BundleLayout layout_;
  const Sharding trained_sharding_;
  const Sharding frozen_sharding_;
  const Teams teams_;
  const Memory transfers_;
  Mover mover_;
  const Tensor device_squares_;  // fp64 [1]
  const Tensor host_squares_;

  std::array<std::unique_ptr<Memory>, 4> memories_;  // By StateKind.
  std::optional<Weights> trained_;
  std::optional<Weights> frozen_;
  std::optional<Gradients> gradients_;
  std::optional<Optimizer> optimizer_;
  std::vector<bool> has_gradient_;  // For each trained group, in this step.
  bool finished_ = false;
  Event updated_;  // The last update has read the gradients.
};

}  // namespace shardfit
