// What each fused kernel is given: one plain struct, passed by value. The struct's type picks the kernel.
//
// NVRTC compiles this file too, and has no standard headers. A void* points at elements of the type that the kernel was
// compiled for. Matrices are contiguous. Nothing needs alignment, though 16 bytes is faster.
#pragma once

namespace shardfit::ops::fused {

using Index = long long;

constexpr int kWarp = 32;
constexpr int kMostThreads = 256;  // Of a block, which is a whole number of warps.

// A thread moves a pack of neighbouring elements at a time: 16 bytes of a row, or of the fp32 arrays of a flat kernel.
constexpr int kPackBytes = 16;
constexpr int kFlatPack = 4;

// The hash of ops/rounding_noise.h.
struct Hash {
  int spread;
  int shifts[2];
  int multipliers[2];
};

// ---- A block for each row

struct NormInput {
  const void* x;
  const void* weight;
  const void* bias;  // Null unless the mean is subtracted.
  Index rows;
  Index width;
  float epsilon;
  float gain_offset;  // Added to the weight.
};

struct NormRows {
  static constexpr const char* kName = "NormRows";
  NormInput in;
  void* y;
  void* copy;  // Of x. May be null.
};

struct NormRowsBackward {
  static constexpr const char* kName = "NormRowsBackward";
  NormInput in;
  void* d_x;
  const void* d_y;
  float* moments;  // [rows,2]: receives each row's mean and scale. May be null.
};

struct FoldLogSums {
  static constexpr const char* kName = "FoldLogSums";
  float* log_sums;
  float* picked;
  float* rivals;  // These two are null together.
  float* totals;
  const void* logits;
  const int* labels;
  Index rows;
  Index width;
  Index first_id;
};

// ---- A thread for each pack

// sums[b] = the sum of d_y * the normed x over rows b, b + bands, ...
struct NormWeightSums {
  static constexpr const char* kName = "NormWeightSums";
  float* sums;  // [bands,width]
  const void* d_y;
  const void* x;
  const float* moments;
  Index rows;
  Index width;
  Index bands;
};

struct Rotate {
  static constexpr const char* kName = "Rotate";
  void* first;  // The first rotated element of the first token.
  const float* table;
  const int* positions;
  Index tokens;
  Index token_stride;
  Index heads;
  Index head_dim;
  Index pairs;  // In a head.
  float direction;
  bool adjacent;
};

enum class Curve { kSilu, kGeluTanh, kGelu, kQuickGelu };  // As Activation, which NVRTC is not shown.

struct ActivationShape {
  Index rows;
  Index width;  // Of y.
  bool gated;
  Curve curve;
};

struct Activate {
  static constexpr const char* kName = "Activate";
  void* y;
  const void* x;
  ActivationShape shape;
};

struct ActivateBackward {
  static constexpr const char* kName = "ActivateBackward";
  void* x;
  void* d_y;
  ActivationShape shape;
};

struct Drop {
  static constexpr const char* kName = "Drop";
  void* to;
  const void* from;
  const int* keys;
  Index rows;
  Index width;
  Hash hash;
  int site_index;
  int threshold;
  float factor;
  bool add;
};

struct LogitGradients {
  static constexpr const char* kName = "LogitGradients";
  void* logits;
  const float* log_sums;
  const float* weights;  // Null: 1.
  const int* labels;
  Index rows;
  Index width;
  Index first_id;
  float scale;
  float inverse_cap;  // 0: no cap.
};

struct SoftCap {
  static constexpr const char* kName = "SoftCap";
  void* x;
  Index count;
  float cap;
};

// ---- A team of threads for each head of q and k. Each thread has one pack of each half of the head.

struct HeadInput {
  void* qkv;
  void* raw;  // [tokens, heads, 2 pairs]
  const void* query_weight;
  const void* key_weight;
  const float* table;  // Null if only a part of each head turns, which Rotate then does.
  const int* positions;
  Index tokens;
  Index token_stride;  // Of qkv.
  Index query_heads;
  Index heads;  // Those of the keys too.
  Index pairs;  // In a head.
  int team;     // A power of two, up to a warp.
  float epsilon;
  float gain_offset;
};

struct NormAndRotate {
  static constexpr const char* kName = "NormAndRotate";
  HeadInput in;
};

struct NormAndRotateBackward {
  static constexpr const char* kName = "NormAndRotateBackward";
  HeadInput in;
  float*
      sums;  // [warps of the grid, query and key, 2 pairs]: each warp's share of the weights' gradients. May be null.
};

// ---- Flat arrays, where the kernel's type is that of the gradient

struct AddStochastically {
  static constexpr const char* kName = "AddStochastically";
  void* to;  // bf16
  const float* from;
  Index count;
  Hash hash;
  unsigned first_counter;
};

struct SumSquares {
  static constexpr const char* kName = "SumSquares";
  double* sums;  // One for each block.
  const void* x;
  Index count;
};

// An AdamStep, in the form that the loops multiply by, here and on the CPU.
struct AdamFactors {
  float gradient_scale;
  float decay;  // 1 - learning rate * weight decay
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float second_correction;  // 1 / sqrt(1 - beta2^step)
  float epsilon;
  float step_size;  // learning rate / (1 - beta1^step)
};

struct AdamW {
  static constexpr const char* kName = "AdamW";
  float* weights;
  float* first_moment;
  float* second_moment;
  const void* gradient;
  void* as_bf16;  // Each receives the new weights, unless it is null.
  void* as_fp16;
  Index count;
  AdamFactors factors;
};

}  // namespace shardfit::ops::fused
