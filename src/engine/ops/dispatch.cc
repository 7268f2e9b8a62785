#include "ops/dispatch.h"

#include <atomic>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "device/tier_check.h"
#include "ops/fused.h"

namespace shardfit::ops {
namespace {

std::atomic<bool>& portable_on_cpu() {
  static std::atomic<bool> portable = environment("SHARDFIT_PORTABLE_OPS") == "1";
  return portable;
}

thread_local bool portable_on_this_thread = false;

}  // namespace

void use_portable_form_on_cpu(bool portable) { portable_on_cpu() = portable; }

PortableScope::PortableScope() : was_portable_(std::exchange(portable_on_this_thread, true)) {}
PortableScope::~PortableScope() { portable_on_this_thread = was_portable_; }

FormKind form_kind(const char* op, Operands operands) {
  check_operands(op, operands);
  const Tensor& first = **operands.begin();
  SHARDFIT_ASSERT(first.defined());
  for (const Tensor* operand : operands) {
    if (operand->defined() && operand->numel() > 0 && first.numel() > 0 && operand->device() != first.device()) {
      throw std::logic_error(std::string(op) + " was given operands on two devices. This is a bug in shardfit.");
    }
  }
  if (portable_on_this_thread || (first.is_cpu() && portable_on_cpu())) return FormKind::kPortable;
  if (fused::form_on(first.device()) != nullptr) return FormKind::kFused;
  return first.is_cpu() ? FormKind::kCpu : FormKind::kPortable;
}

FormKind switched_form_kind(const char* op, Operands operands) {
  const FormKind kind = form_kind(op, operands);
  return kind == FormKind::kFused && !fused::is_on(op) ? FormKind::kPortable : kind;
}

}  // namespace shardfit::ops
