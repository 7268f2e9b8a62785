// What the entry of every op is made of: the checks of its operands, and the choice of its form.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "device/tensor.h"

namespace shardfit::ops {

using Operands = std::initializer_list<const Tensor*>;

enum class FormKind { kPortable, kCpu, kFused };

// Checks where the operands live, and returns the form for that place. The first operand must be defined.
FormKind form_kind(const char* op, Operands operands);

// The same for an op outside Form, whose fused kernels are switched off by the name `op`.
FormKind switched_form_kind(const char* op, Operands operands);

// Returns the function that serves these operands: pick("gate", {&y, &x}, portable::gate, cpu::gate, fused::gate).
template <class Function>
Function* pick(const char* op, Operands operands, Function* portable, Function* cpu, Function* fused) {
  const FormKind kind = switched_form_kind(op, operands);
  return kind == FormKind::kPortable ? portable : kind == FormKind::kCpu ? cpu : fused;
}

// While one lives, the ops that its thread calls take the portable form.
class PortableScope {
 public:
  PortableScope();
  PortableScope(const PortableScope&) = delete;
  PortableScope& operator=(const PortableScope&) = delete;
  ~PortableScope();

 private:
  bool was_portable_;
};

// ---- For assertions on operands

inline bool has_type(const Tensor& x, std::initializer_list<at::ScalarType> types) {
  return x.defined() && std::ranges::find(types, x.scalar_type()) != types.end();
}

inline bool is_real(const Tensor& x) { return has_type(x, {at::kFloat, at::kBFloat16, at::kHalf}); }
inline bool is_matrix(const Tensor& x) { return is_real(x) && x.dim() == 2 && x.is_contiguous(); }

inline bool is(const Tensor& x, at::ScalarType type, at::IntArrayRef sizes) {
  return has_type(x, {type}) && x.sizes() == sizes && x.is_contiguous();
}

inline bool is_like(const Tensor& x, const Tensor& model) { return is(x, model.scalar_type(), model.sizes()); }

}  // namespace shardfit::ops
