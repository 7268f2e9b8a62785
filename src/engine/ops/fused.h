// The fused form: one or two kernels of our own for each op that the portable form needs several passes over memory
// for. Its other ops are the portable form's. The kernels are in ops/fused_kernels.h.
//
// Nothing here waits for the device. install() and switch_off() must not be called while an op runs.
#pragma once

#include <string_view>

#include "ops/form.h"
#include "ops/fused_gpu.h"

namespace shardfit::ops::fused {

// From now on the tensors that `gpu` takes get this form, with all its kernels on. Null undoes it. Not owning.
void install(Gpu* gpu);

// Gives the op of that name back to the portable form. False if it has no kernel, or no longer has one.
bool switch_off(std::string_view op);

// For pick() in ops/dispatch.h. Asking makes the op known to switch_off().
bool is_on(std::string_view op);

// Null unless the form is installed for that device.
const Form* form_on(at::Device device);

}  // namespace shardfit::ops::fused
