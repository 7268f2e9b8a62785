// The gated delta rule, on the terms of ops/ops.h. Each value head has a state S[dk,dv], which is 0 at a row's start:
//
//   S = exp(g) S;   S += k beta (v - S'k)';   out = S'q
//
// where q and k are first scaled to length 1, and q then by 1 / sqrt(dk);  beta = sigmoid(b);  and
// g = -exp(log_rate) softplus(a + bias). Of the hv value heads, head j reads key head j / (hv / hk).
//
// Every form takes a chunk of 64 tokens at a time, one token in each row of these matrices. D_ij is the decay from
// token j to token i, or 0 for j > i; e is that from before the chunk to each token, and f that from each to the last,
// n.
//
//   N = K K' * D, strictly below the diagonal        P = Q K' * D
//   W = (I + N beta)^-1 (V - e K S)                  U = beta W
//   O = e Q S + P U                                  next S = e_n S + (f K)' U
//
// The backward recomputes S and W, and then takes the chunks from last to first. Z is the gradient of the next S.
//
//   dV = (I + N beta)'^-1 beta (P' dO + f K Z)       dS = e_n Z + (e Q)' dO - (e K)' dV
//   A = dO U' * D                                    B = -dV U' * D, strictly below the diagonal
//   dQ = e dO S' + A K                               dK = f U Z' - e dV S' + A' Q + (B + B') K
//   db = (1 - beta) rows(dV * W)
//   dg_t = the sum of (A * Q K' + B * K K')_ij over j < t <= i,  + e_n sum(S * Z)
//          + the sum over i >= t of rows(e (Q * dO S' - K * dV S'))_i  + the sum over j < t of rows(f K * U Z')_j
//
// dg sums just the terms that g_t scales. A difference of running sums would drown it in rounding where decay is
// strong.
#pragma once

#include "base/delta_shape.h"
#include "ops/ops.h"

namespace shardfit::ops {

struct DeltaGates {
  Tensor inputs;     // [T,2hv]: every b, then every a. May be a column slice.
  Tensor log_rates;  // [hv]
  Tensor biases;     // [hv]
};

// out[T,hv dv] from qkv[T, 2 hk dk + hv dv]. A single row needs no device_bounds.
// state[hv,dk,dv], if given, is fp32: the one row goes on from it, and leaves its last state there.
void delta_rule(const Tensor& out, const Tensor& qkv, const DeltaGates& gates, const PackedRows& rows,
                const DeltaShape& shape, const Tensor& state = {});

// Overwrites qkv and gates.inputs with their gradients. The two [hv] are each undefined where they are not wanted.
void delta_rule_backward(const Tensor& qkv, const DeltaGates& gates, const Tensor& d_log_rates, const Tensor& d_biases,
                         const Tensor& d_out, const PackedRows& rows, const DeltaShape& shape);

}  // namespace shardfit::ops
