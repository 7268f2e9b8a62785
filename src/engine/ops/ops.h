// The kernels. Each runs on the calling thread's stream, writes into tensors that the caller owns, and never waits for
// the device. CPU tensors get the tuned form (ops/cpu.h); CUDA tensors get our fused kernels (ops/fused.h), cuBLAS and
// FlashAttention, and otherwise the portable form (ops/portable.h), which SHARDFIT_PORTABLE_OPS=1 gives to all.
//
// T tokens, H hidden size, I MLP width, h query heads, g key/value heads, d head size, S targets, V ids of one tile.
// Tensors are contiguous and of the compute type (fp32, bf16 or fp16) unless said otherwise; arithmetic is fp32.
// Weight gradients are fp32 and are added to. Any count may be 0. Results do not depend on timing on a CPU.
#pragma once

#include <cstdint>
#include <vector>

#include "base/functions.h"
#include "device/tensor.h"

namespace shardfit::ops {

// ---- Matrix products

enum class Into { kReplace, kAdd };

// out[M,N] = scale * a[M,K] b[K,N], or +=. a and b share a type, and may be transposed views or row or column slices.
// out has their type or fp32, and may be a row or column slice.
void matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale = 1);

void add_bias(const Tensor& x, const Tensor& bias);           // x[T,N] += bias[N]
void bias_backward(const Tensor& d_bias, const Tensor& d_y);  // d_bias[N] += the column sums of d_y[T,N]

// ---- Norms

struct Norm {
  NormKind kind = NormKind::kRms;
  double epsilon = 0;
  Tensor weight;  // [H]
  Tensor bias;    // [H]; undefined unless the kind has one.
};

void norm(const Tensor& y, const Tensor& x, const Norm& norm);  // Over each row of x[T,H].

// norm(y, x, norm) and copy = x, in one pass: the copy starts the residual that a branch's last product adds to.
void norm_and_copy(const Tensor& y, const Tensor& copy, const Tensor& x, const Norm& norm);

// d_x += the gradient through the norm, which suits a residual stream. d_x is neither d_y nor x.
// d_weight[H] and d_bias[H] += their gradients; each is undefined where it is not wanted.
void norm_backward(const Tensor& d_x, const Tensor& d_weight, const Tensor& d_bias, const Tensor& d_y, const Tensor& x,
                   const Norm& norm);

// ---- Rotary embedding

struct RotaryShape {
  int64_t heads = 0;  // The first this many of each row are rotated: h + g.
  int64_t head_dim = 0;
  int64_t first = 0;   // The first of the r rotated dimensions of each head.
  bool pairs = false;  // Pairs element 2i with 2i + 1, not i with i + r/2.
};

// In place on qkv[T,(h+2g)d]. table[P,r] is fp32: for each position r/2 cosines, then r/2 sines. positions[T] is int32.
// The backward is the same call with `inverse` set.
void rotary(const Tensor& qkv, const RotaryShape& shape, const Tensor& table, const Tensor& positions, bool inverse);

// The RMS norms of each query head and of each key head, whose weights are [d].
struct HeadNorms {
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  Norm query;
  Norm key;  // Of the same kind and epsilon.
};

// In place on qkv, in one pass: norms the heads of q and k, and rotates the first r dimensions of each in
// halves, where table is [P,r]. raw[T,(h+g)d] receives q and k as they were.
void norm_and_rotate(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table,
                     const Tensor& positions);

// In place on the gradient of qkv. The weights' gradients [d] are each undefined where they are not wanted.
void norm_and_rotate_backward(const Tensor& d_qkv, const Tensor& d_query_weight, const Tensor& d_key_weight,
                              const Tensor& raw, const HeadNorms& norms, const Tensor& table, const Tensor& positions);

// ---- The MLP's activation

// y[T,I] = f(gate) * up, where x[T,2I] has the gate in its first I columns; or, if x is [T,I], y = f(x).
void activate(const Tensor& y, const Tensor& x, Activation f);

// In place: x becomes its gradient, and d_y becomes y, which the next matrix's weight gradient needs.
void activate_backward(const Tensor& x, const Tensor& d_y, Activation f);

// ---- Dropout

// A mask that is a function of each token's key, the site and the column alone, so it does not depend on the layout.
struct Dropout {
  double probability = 0;  // Below 1.
  Tensor keys;             // [T], int32: random bits for each token.
  std::uint32_t site = 0;

  bool active() const { return probability > 0 && keys.defined(); }
};

// to[T,N] = from[T,N] * mask / (1 - probability), or +=. The two may be the same tensor. It is its own backward.
void dropout(const Tensor& to, const Tensor& from, const Dropout& mask, Into into);

// ---- Attention within each row of a pack

struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int compute_capability = 0;    // Picks the CUDA kernel; see cuda_attention_kernel() in base/scratch.h.
  double scale = 0;              // 0: 1 / sqrt(d).
  int64_t window = 0;            // How many keys a query sees, itself included. 0: all.
  double score_cap = 0;          // c tanh(z / c); 0 is none.
  Dropout dropout;               // On the probabilities, by the query's key, the head and the key's position.
  int64_t kv_heads_at_once = 0;  // Bounds what a GPU's kernels allocate, and leaves the result alone. 0: all.
  bool both_ways = false;        // Each query sees its whole row. Otherwise attention is causal.
};

// Tokens from `begin` up to `end`, within one row.
struct TokenSpan {
  int32_t begin = 0;
  int32_t end = 0;
};

struct PackedRows {
  std::vector<int32_t> bounds;    // rows + 1 token offsets, from 0 to T. No row is empty.
  Tensor device_bounds;           // The same, int32, in device memory.
  std::vector<int32_t> prefixes;  // For each row, how many leading keys all its queries see. Empty: none.
  // For each row, how many of its leading tokens are those of the row before it, which itself shares none. The tensors
  // hold them once, so `bounds` end that much past T. Empty: none. Attention then takes temporaries to unfold the rows.
  std::vector<int32_t> shared;
  // In order, and counted as `bounds` are. A query in one also sees its later keys; a window still hides earlier ones.
  std::vector<TokenSpan> spans;
};

// out[T,hd] from qkv[T,(h+2g)d]. log_sums[h,T] is fp32, for the backward.
void attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
               const AttentionShape& shape);

// Overwrites qkv with its gradient.
void attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                        const PackedRows& rows, const AttentionShape& shape);

// ---- Rows by index, for the embedding and for picking out the scored positions. Indices are int32 [n].

// to[to_rows[i]] = from[from_rows[i]]. An undefined index tensor means i. to_rows has no repeats.
// The two types may differ.
void copy_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows);

// to[to_rows[i]] += from[from_rows[i]], where `to` is fp32 and to_rows may repeat.
void add_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows);

// ---- Cross-entropy, one vocabulary tile at a time. logits[S,V] are of ids first_id onwards; labels[S] is int32.

// Folds the tile into log_sums[S] (fp32; -inf before the first tile), and writes to picked[S] (fp32) the logit of each
// label that lies in it. A NaN or +inf logit makes that target's loss non-finite.
// The last two are fp32 [S], and both undefined where they are not wanted. `totals` (0 at first) sums the logits.
// `rivals` (-inf at first) is the least logit that makes the label the argmax, where ties go to the lower id.
void cross_entropy_tile(const Tensor& log_sums, const Tensor& picked, const Tensor& logits, const Tensor& labels,
                        int64_t first_id, const Tensor& rivals = {}, const Tensor& totals = {});

// In place: logits become (softmax - one_hot) * scale, given the log_sums of all tiles, and times each target's weight
// if there are weights[S] (fp32). If they came from soft_cap(), give its `cap`: the gradient is of what went into that.
void cross_entropy_backward(const Tensor& logits, const Tensor& log_sums, const Tensor& labels, int64_t first_id,
                            double scale, double cap = 0, const Tensor& weights = {});

// In place: x = cap * tanh(x / cap).
void soft_cap(const Tensor& x, double cap);

// ---- Flat arrays

// to = from, between any two of the three types, rounding to nearest. The shapes are equal.
void convert(const Tensor& to, const Tensor& from);

// to += from, where `from` is fp32 and `to` fp32 or bf16. A bf16 sum is rounded stochastically, by random bits that are
// a function of `seed` and first_index + i alone.
void accumulate(const Tensor& to, const Tensor& from, std::uint64_t seed, int64_t first_index);

// total[1] += sum(x^2), in fp64. x is fp32 or bf16. Non-finite if any element is, and only then.
void add_squares(const Tensor& total, const Tensor& x);

struct AdamStep {
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  double gradient_scale = 1;  // From clipping.
  int64_t step = 1;           // From 1.
};

// torch.optim.AdamW in one pass. All are fp32, except that the gradient, which is only read, may be bf16.
void adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
           const AdamStep& step);

// adamw(), and rounded = the new weights in bf16 or fp16, in one pass.
void adamw_and_cast(const Tensor& rounded, const Tensor& weights, const Tensor& first_moment,
                    const Tensor& second_moment, const Tensor& gradient, const AdamStep& step);

}  // namespace shardfit::ops
