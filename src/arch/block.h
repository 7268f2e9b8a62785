// A block of a model, as a plain value:  x += mixer(norm(x)),  then  x += feed_forward(norm(x)).
// arch/description.h turns it into the lists that everything else reads.
#pragma once

#include <any>
#include <string>
#include <vector>

#include "base/functions.h"
#include "base/units.h"

namespace shardfit {

// What a tensor is for. A group holds its tensors in this order.
enum class Role {
  kMatrix,  // Of a linear layer, which may take an adapter.
  kStack,   // Matrices of which each token meets some, as the experts'.
  kNorm,    // Before a branch.
  kBias,
  kNormBias,
  kInnerNorm,
  kPostNorm,   // On a branch's output.
  kParameter,  // Any other that can be trained.
  kConstant,   // Read from the files and saved again, but never trained.
  kOutside,    // Not in a block.
};

struct TensorSpec {
  std::string name;  // As in the weight files.
  std::vector<int64_t> shape;
  Role role = Role::kOutside;
  bool transposed = false;  // A matrix that is stored [in, out].
  bool router = false;      // A matrix that picks experts. It is never quantised, and `all` gives it no adapter.

  int64_t elements() const;
};

class Describer;

// Holds a copy of any value that has `void describe(const Describer&) const`, such as an AttentionSpec or an MlpSpec.
class BranchKind {
 public:
  BranchKind() = default;
  template <class Spec>
  BranchKind(Spec spec)  // NOLINT(google-explicit-constructor)
      : spec_(std::move(spec)),
        describe_([](const std::any& held, const Describer& to) { std::any_cast<const Spec&>(held).describe(to); }) {}

  // Null if it holds another kind.
  template <class Spec>
  Spec* as() {
    return std::any_cast<Spec>(&spec_);
  }
  template <class Spec>
  const Spec* as() const {
    return std::any_cast<Spec>(&spec_);
  }

  void describe(const Describer& to) const { describe_(spec_, to); }

 private:
  std::any spec_;
  void (*describe_)(const std::any&, const Describer&) = nullptr;
};

// x += dropout(scale * post_norm(kind(norm(x)))). Modules are named within the block; an empty name means none.
struct BranchSpec {
  std::string norm;
  BranchKind kind;
  std::string post_norm;
  double scale = 1;
  double dropout = 0;
  double normed_residual = 0;  // If positive, the branch adds to norm(x) times this, and not to x.
};

struct BlockSpec {
  int64_t hidden = 0;
  NormKind norm = NormKind::kRms;
  double norm_epsilon = 0;
  bool transposed = false;  // Its matrices are stored [in, out].
  BranchSpec mixer;
  BranchSpec feed_forward;
  // The starts of the names that transformers lists first, in its order. The rest follow in the order of use.
  std::vector<std::string> listed_first;
};

}  // namespace shardfit
