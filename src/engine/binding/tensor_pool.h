// The memory of a script's large tensors on a CPU.
//
// torch takes them from malloc, whose heap a forward leaves full of holes: several times the activations, which no plan
// could foresee. The pool maps each by itself and reuses it, and never holds more than was once in use.
#pragma once

#include "base/units.h"

namespace shardfit {

void install_tensor_pool();  // Once: as torch's allocator for the CPU. Earlier tensors stay valid.

Bytes heap_in_use();  // By the pool's tensors, and by all that comes from malloc.

// Gives what the pool and malloc keep for reuse back to the system.
void return_free_memory();

}  // namespace shardfit
