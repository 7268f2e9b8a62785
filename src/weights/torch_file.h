// The tensors of a file that torch.save wrote: a zip archive that holds a pickle, data.pkl, and one member for each
// storage.
#pragma once

#include <string>

#include "weights/tensor_entry.h"

namespace shardfit {

// Runs nothing. Tensors may share a storage, and each is checked to lie inside its own. Throws UserError.
TensorEntries read_torch_file(const Path& path);

// The sentence that tells how to rewrite such a file in the form that can be read in place.
std::string how_to_save_again();

}  // namespace shardfit
