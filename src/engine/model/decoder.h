// The decoder layer of every family:  x += Wo attention(norm(x)),  then  x += Wout activation(Win norm(x)).
// ModelSpec says what varies: the kinds of norm and activation, further norms, rotation, masks and dropout.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "model/batch.h"
#include "model/layer_weights.h"
#include "model/rotary.h"

namespace shardfit {

class Decoder {
 public:
  // Fills out[T,hd] from the rotated qkv[T,(h+2g)d] of one pass through one layer.
  using Attention =
      std::function<void(const Tensor& out, const Tensor& qkv, int64_t layer, const ops::AttentionShape& shape)>;

  // An `attention` takes the place of that within each row, as where earlier tokens wait in a cache. There is then no
  // backward.
  explicit Decoder(const ModelContext& context, Attention attention = {});

  void prepare() const { rotary_.fill(); }  // Once, on the compute stream.

  // x, y and d_x are [tokens, hidden]. The backward turns d_x from the gradient of y into that of x.
  void forward(const Batch& batch, int64_t layer, const UnitTensors& unit, const Tensor& x, const Tensor& y) const;
  void backward(const Batch& batch, int64_t layer, const UnitTensors& unit, const Tensor& x, const Tensor& d_x) const;

  // For a diagnosis: the tensors within a layer, each [pass tokens, width], as the last forward() or backward() of this
  // one pass has left them, in the order in which they were computed.
  std::vector<std::pair<const char*, Tensor>> inner_tensors(const Batch::Pass& pass, int64_t layer,
                                                            const UnitTensors& unit, bool backward) const;

 private:
  // What the backward of one pass needs. The outputs of norms and activations are cheaper to make again than to keep.
  struct Saved {
    Tensor qkv;  // After the rotation.
    Tensor attention;
    Tensor log_sums;
    Tensor residual;  // Between attention and MLP.
    Tensor mlp_in;
    Tensor raw_qk;    // Queries and keys before their norms.
    Tensor branches;  // [2, tokens, hidden]: the outputs of attention and of the MLP, before their norms.
    Tensor narrow;    // See AdapterPass.
  };

  // One pass through one layer.
  struct Work {
    const Batch::Pass& pass;
    const LayerWeights& weights;
    Saved saved;

    AdapterPass adapters() const { return {pass.dropout_keys, saved.narrow}; }
  };

  // The way from a branch's last matrix back into the residual stream.
  struct Exit {
    const Linear& linear;
    const NormLayer& post_norm;
    Tensor before_norm;
    ops::Dropout dropout;
  };

  int64_t kept_index(int64_t layer) const;  // Negative if the layer is recomputed.
  Work work(const Batch::Pass& pass, const LayerWeights& weights) const;
  Exit exit_of(const Work& work, Site site) const;
  ops::AttentionShape attention_shape(const Work& work) const;
  static Tensor scratch(const Tensor& buffer, const Work& work, int64_t width);

  Tensor enter(const Work& work, const Tensor& x, const NormLayer& norm, const Tensor& next) const;
  void enter_backward(const Work& work, const Tensor& d_x, const Tensor& d_y, const Tensor& x, const NormLayer& norm,
                      const Linear& linear) const;
  void leave(const Work& work, const Tensor& y, const Tensor& x, const Exit& exit) const;
  Tensor leave_backward(const Work& work, const Tensor& d_y, const Exit& exit) const;
  void place_heads(const Work& work, bool windowed_layer, bool backward) const;
  Tensor activation(const Work& work) const;

  void attention_branch(const Work& work, const Tensor& x) const;
  void attention_branch_backward(const Work& work, const Tensor& x, const Tensor& d_x) const;
  void mlp_branch_backward(const Work& work, const Tensor& d_x) const;

  ModelContext context_;
  const ModelSpec& spec_;
  Attention attention_;
  Projector projector_;
  RotaryTables rotary_;
  Saved saved_;  // The flat buffers.
  Tensor normed_;
  Tensor mlp_activation_;
  Tensor branch_gradient_;
  Tensor branch_output_;
  Tensor qkv_by_head_;
};

}  // namespace shardfit
