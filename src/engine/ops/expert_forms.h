// The three forms of ops/experts.h. experts.cc checks the operands, and returns early if they are empty.
#pragma once

#include "ops/experts.h"
#include "ops/fused_experts_arguments.h"

namespace shardfit::ops {

struct ExpertForm {
  decltype(&ops::route) route;
  decltype(&ops::sort_picks) sort_picks;
  decltype(&ops::route_backward) route_backward;
  decltype(&ops::combine_picks) combine_picks;
  decltype(&ops::grouped_matmul) grouped_matmul;
  decltype(&ops::grouped_weight_gradient) grouped_weight_gradient;
  decltype(&ops::activate_experts) activate_experts;
  decltype(&ops::activate_experts_backward) activate_experts_backward;
};

extern const ExpertForm kPortableExperts;
extern const ExpertForm kCpuExperts;
extern const ExpertForm kFusedExperts;

// What the CPU's loops and the fused kernels both take.
fused::Router router_of(const Routing& routing, const RouterRule& rule);
fused::GateShape shape_of(const ExpertGate& gate, int64_t width);

}  // namespace shardfit::ops
