// What the fused kernels of the convolution, the gates and the delta rule are given, on the terms of
// ops/fused_arguments.h.
#pragma once

#include "ops/fused_arguments.h"

namespace shardfit::ops::fused {

struct RowBounds {
  const int* bounds;  // count + 1 token offsets. Null for one row.
  Index count;
  Index tokens;
};

// ---- The convolution: a thread for each pack of channels and each run of tokens

constexpr int kWindowTokens = 4;

struct Sliding {
  const void* from;
  const void* weight;   // [channels,taps]
  const void* history;  // [kWindowTokens - 1, channels], or null for zeros.
  Index stride;         // Of `from`.
  Index channels;
  Index run;
  RowBounds rows;
  int taps;
  bool backward;  // From the last token to the first, and without SiLU.
};

struct Convolve {
  static constexpr const char* kName = "Convolve";
  Sliding in;
  void* to;
  Index to_stride;
};

// Takes d_y back through SiLU, in place.
struct ConvolveSlopes {
  static constexpr const char* kName = "ConvolveSlopes";
  Sliding in;
  void* d_y;
  float* sums;  // [runs,kWindowTokens,channels]: each run's share of the taps' gradient. May be null.
};

// ---- Gates

struct SigmoidGate {
  static constexpr const char* kName = "SigmoidGate";
  void* y;  // Or its gradient.
  const void* x;
  void* gate;
  Index count;
  bool backward;
};

// A warp takes each head of each token.
struct GatedHeads {
  void* y;  // Or its gradient.
  void* x;
  void* gate;
  const void* weight;
  Index tokens;
  Index gate_stride;
  Index heads;
  Index head_dim;
  float epsilon;
};

struct GatedNorm {
  static constexpr const char* kName = "GatedNorm";
  GatedHeads in;
};

struct GatedNormBackward {
  static constexpr const char* kName = "GatedNormBackward";
  GatedHeads in;
  float* sums;  // [warps of the grid, head_dim] += each warp's share of the weight's gradient. May be null.
};

// ---- The delta rule: blocks of kMostThreads. The letters are those of ops/delta_rule.h.

constexpr int kChunkTokens = 64;

// What a token's row of a matrix is multiplied by. Those of q and k include their norms.
enum DeltaFactor : unsigned char {
  kOfQuery,
  kOfKey,
  kOfBeta,
  kOfEntry,         // e
  kOfQueryReading,  // e q
  kOfKeyReading,    // -e k
  kOfKeyLeaving,    // f k
  kOfKeyWriting,    // f beta k
  kOfWriteLeaving,  // f beta
  kOfDecayHigh,     // The sum of g from the chunk's start, in two parts, so that differences keep their digits.
  kOfDecayLow,
  kFactorKinds,
};

struct DeltaWork {
  void* qkv;
  void* out;  // Or its gradient.
  void* gates;
  const void* log_rates;
  const void* biases;
  const float* first_state;  // Each [value_heads,dk,dv], or null.
  float* last_state;
  Index gates_stride;
  RowBounds rows;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;

  // The value heads of this launch, which are all those of some key heads, and the temporaries of each in turn.
  int first_head;
  int heads;
  float* factors;   // [kFactorKinds,T]
  float* inverses;  // [T,kChunkTokens]: (I + N beta)^-1
  float* scores;    // [T,kChunkTokens]: P
  float* overlaps;  // [T,kChunkTokens]: N. Null in the forward, as are the gradients.
  float* writes;    // [T,dv]: W
  float* d_values;  // [T,dv]
  // [(T - 1) / kChunkTokens, dk, dv]: S between the chunks of a row. Such places lie at least a chunk apart.
  float* states;
  float* d_states;
};

// For each chunk and head: the factors and the triangles.
struct DeltaPrepare {
  static constexpr const char* kName = "DeltaPrepare";
  DeltaWork work;
};

// For each row, head and strip of dv, chunk after chunk: W and S.
struct DeltaScan {
  static constexpr const char* kName = "DeltaScan";
  DeltaWork work;
};

// For each chunk, head and strip of dv.
struct DeltaOutput {
  static constexpr const char* kName = "DeltaOutput";
  DeltaWork work;
};

// As DeltaScan, from the last chunk to the first: dV and dS.
struct DeltaScanBackward {
  static constexpr const char* kName = "DeltaScanBackward";
  DeltaWork work;
};

// For each chunk and key head: the gradients of q, k, b and a.
struct DeltaGradients {
  static constexpr const char* kName = "DeltaGradients";
  DeltaWork work;
  float* of_blocks;  // For each block: A, B, dQ and dK, summed over the value heads.
  float* terms;      // [T,2,value_heads]: each token's share of the gradients of the log rates and the biases.
};

}  // namespace shardfit::ops::fused
