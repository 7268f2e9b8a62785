// The decoder layers of Llama and Qwen2:  x += Wo attention(norm(x)),  then  x += Wdown swiglu(Win norm(x)).
#pragma once

#include "model/batch.h"
#include "model/context.h"

namespace shardfit {

class Decoder {
 public:
  Decoder(const ModelContext& context, int64_t longest_row, int compute_capability);

  // Fills the rotary table. Once, on the compute stream.
  void prepare() const;

  // x, y and d_x are [tokens, hidden]. The backward turns d_x from the gradient of y into that of x.
  void forward(const Batch& batch, int64_t layer, const Tensor& weights, const Tensor& x, const Tensor& y) const;
  void backward(const Batch& batch, int64_t layer, const Tensor& weights, const Tensor& gradient, const Tensor& x,
                const Tensor& d_x) const;

 private:
  struct Linear {
    Tensor matrix;  // [out, in]
    Tensor bias;    // Undefined if there is none.
  };

  // Views of a layer's weights, or of their gradients.
  struct Parameters {
    Tensor attention_norm;
    Linear qkv;
    Linear attention_out;
    Tensor mlp_norm;
    Linear mlp_in;
    Linear mlp_out;
  };

  // What the backward of one pass needs. The outputs of the norms and of SwiGLU are cheaper to make again than to keep.
  struct Saved {
    Tensor qkv;  // After the rotation.
    Tensor attention;
    Tensor log_sums;
    Tensor residual;  // Between attention and MLP.
    Tensor mlp_in;
  };

  Parameters parameters(const Tensor& flat) const;
  int64_t kept_index(int64_t layer) const;  // Negative if the layer is recomputed.
  Saved saved(int64_t layer, const Batch::Pass& pass) const;
  Tensor normed(const Tensor& x, const Tensor& weight) const;
  void project(const Tensor& y, const Tensor& x, const Linear& linear, ops::Into into) const;
  void add_weight_gradient(const Linear& gradient, const Tensor& d_y, const Tensor& x) const;
  Tensor input_gradient(const Tensor& buffer, const Tensor& d_y, const Linear& linear) const;
  void fill_saved(const Batch::Pass& pass, const Parameters& weights, const Tensor& x, const Saved& saved) const;

  ModelContext context_;
  int64_t longest_row_;
  ops::AttentionShape shape_;
  Saved saved_;  // The flat buffers.
  Tensor normed_;
  Tensor mlp_activation_;
  Tensor branch_gradient_;
  Tensor panels_;
  Tensor rotary_table_;
};

}  // namespace shardfit
