// What a block consists of: its tensors, its buffers and its arithmetic. Each kind of mixer and feed-forward says this
// once, to a Describer. Planning, loading, tuning, saving, generation and the diagnosis read the result.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arch/block.h"
#include "base/delta_shape.h"
#include "base/scratch.h"

namespace shardfit {

// The handles by which a kind's forward and backward ask for what it described. Each kind numbers its own, from 0.
enum class LinearId : int {};
enum class NormId : int {};
enum class WeightId : int {};
enum class BufferId : int {};

// What every block has around its kinds.
constexpr NormId kEntryNorm{-1};
constexpr NormId kExitNorm{-2};
constexpr BufferId kResidual{-1};  // Between the branches.
constexpr BufferId kNormed{-2};
constexpr BufferId kNormedGradient{-3};
constexpr BufferId kBranchOutput{-4};
constexpr BufferId kBeforeExitNorms{-5};  // Of both branches, one after the other.
constexpr BufferId kAdapterInputs{-6};    // x A' of each linear layer in turn.
constexpr BufferId kStackNarrow{-7};      // x A' of one stack's adapter, for each pick.
constexpr BufferId kStackNarrowGradient{-8};

// The buffer of kNormedGradient. A mixer may use it too, until its mix_backward() ends.
constexpr std::string_view kBranchGradientBuffer = "branch_gradient";

enum class Side { kMixer, kFeedForward };

// Tensors, or runs of their elements, that lie back to back and act as one: q, k and v form one matrix.
struct TensorSlot {
  struct Piece {
    int tensor = 0;  // In BlockDescription::tensors.
    int64_t first = 0;
    int64_t elements = 0;
  };

  Side side = Side::kMixer;
  int id = 0;  // By its role a LinearId, a NormId or a WeightId. A bias has that of its matrix or norm.
  Role role = Role::kParameter;
  std::vector<int64_t> shape;  // Of all pieces together, as stored.
  std::vector<Piece> pieces;
  int part = 0;                  // Each part of a block is gathered on its own.
  double share = 1;              // Of the tokens, that meet each of its elements.
  std::string stack;             // Of a run of a stack: what an adapter on all of it is named after.
  std::optional<NormKind> norm;  // Of a norm's weight.
};

// The tokens that a buffer has room for. A pass holds whole rows, and is one tile unless the plan cuts long rows.
enum class Extent { kTile, kPass, kSweep };

enum class ElementKind { kCompute, kFloat, kIndex };  // The compute type, fp32 or int32.

// Elements.
struct Room {
  int64_t width = 0;    // For each token.
  int64_t fixed = 0;    // Once. Where a buffer outlasts its tile, for each tile; it has no width then.
  int64_t per_row = 0;  // In scratch only.
};

enum class BufferUse {
  kSaved,    // From the forward for the backward. A layer keeps it for a sweep, or makes an extent's worth again.
  kScratch,  // Shared by all layers.
  kCached,   // In generation: what each sequence has in each layer. The width is for each token of the context.
};

struct BufferSpec {
  std::string_view name;  // A literal, which the plan prints. Blocks that use one name share its memory.
  Room room;
  Extent extent = Extent::kTile;
  ElementKind element = ElementKind::kCompute;
  const char* label = nullptr;  // What the diagnosis calls it, if it is shown one.
};

struct DescribedBuffer : BufferSpec {
  BufferUse use = BufferUse::kScratch;
  Side side = Side::kMixer;  // A negative id is the block's, on either side.
  BufferId id{};
};

// What the time model cannot tell from the weights.
struct BlockCost {
  double per_token = 0;       // FLOP of the forward. The backward is taken to be twice that.
  double per_token_pair = 0;  // Times the square of a row's length.
  int64_t window = 0;         // If positive, tokens further apart cost nothing.
  double streamed = 0;        // Elements that ops other than products read and write for a token, both ways together.
};

struct BlockDescription {
  std::vector<TensorSpec> tensors;       // In the order of use, named within the block.
  std::vector<TensorSlot> slots;         // In the order of memory. They hold each element once.
  std::vector<DescribedBuffer> buffers;  // In the order of use.
  int parts = 1;                         // Those after the first belong to the feed-forward.
  BlockCost cost;
  std::optional<AttentionLoad> attention;  // The shape of its attention, whose kernels allocate for themselves.
  std::optional<DeltaShape> delta_rule;    // The same for its delta rule.
  int64_t experts = 0;
  int64_t picks = 0;  // The experts that each token meets.
  bool has_dropout = false;
  bool recurrent = false;  // What it caches cannot be taken back to an earlier token.
};

BlockDescription describe(const BlockSpec& block);

// Takes down one branch.
class Describer {
 public:
  struct Module {
    std::string name;
    int64_t outputs = 0;
  };

  Describer(const BlockSpec& block, Side side, BlockDescription& whole) : block_(block), side_(side), whole_(whole) {}

  int64_t hidden() const { return block_.hidden; }
  BlockDescription& whole() const { return whole_; }  // For its cost and its flags.

  // One product serves all of `modules`, whose outputs lie side by side. Each may take an adapter.
  void linear(LinearId id, const std::vector<Module>& modules, int64_t inputs, bool bias) const;
  void norm(NormId id, const std::string& module, int64_t width, std::optional<NormKind> kind = {}) const;
  void weight(WeightId id, TensorSpec tensor) const;  // Its role is kParameter, kConstant or kStack.

  // For a weight that is made of several tensors, or of a run of one. An id may be used once in each part.
  TensorSlot::Piece tensor(TensorSpec tensor) const;  // Returns all of it.
  void weight(WeightId id, std::vector<int64_t> shape, std::vector<TensorSlot::Piece> pieces, int part = 0,
              double share = 1) const;

  void save(BufferId id, const BufferSpec& buffer) const { add(BufferUse::kSaved, id, buffer); }
  void scratch(BufferId id, const BufferSpec& buffer) const { add(BufferUse::kScratch, id, buffer); }
  void cache(BufferId id, const BufferSpec& buffer) const { add(BufferUse::kCached, id, buffer); }

 private:
  TensorSlot& add_slot(int id, std::vector<int64_t> shape, std::vector<TensorSlot::Piece> pieces) const;
  void add(BufferUse use, BufferId id, const BufferSpec& buffer) const;

  const BlockSpec& block_;
  Side side_;
  BlockDescription& whole_;
};

}  // namespace shardfit
