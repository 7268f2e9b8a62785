// The ops of a mixture of experts, on the terms of ops/ops.h.
//
// T tokens, E experts, k picks for each token. The R = Tk picks are sorted by expert, and within an expert by token.
// A sorted matrix has a row for each, so its size does not depend on the routing, and no token is dropped.
//
// `starts`, int32 [G+1], is a slice of Routing::starts: the rows of G successive experts. An op that is given it
// touches no other rows. It stays on the device. Only the portable form reads it on the host, and so waits on a GPU.
#pragma once

#include "base/routing.h"
#include "ops/ops.h"

namespace shardfit::ops {

struct Routing {
  Tensor scores;  // [T,E], fp32
  Tensor picks;   // [T,k], int32: distinct experts, the best first.
  // What sort_picks() adds.
  Tensor rows;    // [T,k], int32: the sorted row of each pick.
  Tensor tokens;  // [R], int32: the token of each row.
  Tensor starts;  // [E+1], int32: the first row of each expert, and R.
};

// Turns the logits in routing.scores into scores, and fills routing.picks and weights[T,k], fp32. Sigmoid scores take a
// preference[E], fp32, that is added for the choice alone; it may be undefined. A NaN logit gives a NaN weight.
void route(const Routing& routing, const Tensor& weights, const Tensor& preference, const RouterRule& rule);

// Fills the rest of `routing`, and row_weights[R], fp32, from weights[T,k].
void sort_picks(const Routing& routing, const Tensor& row_weights, const Tensor& weights);

// d_logits[T,E], from the gradient of the row weights [R], and from d_scores[E], which every token's scores have too.
// Both are fp32. The second may be undefined.
void route_backward(const Tensor& d_logits, const Tensor& d_row_weights, const Tensor& d_scores, const Routing& routing,
                    const RouterRule& rule);

// y[T,N] += the sum of each token's rows of sorted[R,N].
void combine_picks(const Tensor& y, const Tensor& sorted, const Routing& routing);

// For the rows of each expert g: out[R,N] = scale * a[R,K] b[g][K,N], or +=. Each matrix of b may be a transposed view.
// out has their type or fp32.
void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                    double scale = 1);

// For the rows of each expert g: out[g][M,N] = scale * a[R,M]' b[R,N], or +=. out is fp32. No rows give zeros.
void grouped_weight_gradient(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                             double scale = 1);

// y[R,I] = row_weights * the activation of x[R,2I]. Weighing here, and not after the last product, spares the backward
// that product's result. Undefined `starts` mean all rows.
void activate_experts(const Tensor& y, const Tensor& x, const Tensor& row_weights, const Tensor& starts,
                      const ExpertGate& gate);

// In place, as activate_backward(). Writes d_row_weights[R], fp32.
void activate_experts_backward(const Tensor& x, const Tensor& d_y, const Tensor& d_row_weights,
                               const Tensor& row_weights, const Tensor& starts, const ExpertGate& gate);

}  // namespace shardfit::ops
