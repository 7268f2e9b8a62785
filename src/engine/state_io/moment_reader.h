// Reads a checkpoint's moments in the width that the job holds them in, whichever they were saved in.
#pragma once

#include "checkpoint/state_file.h"
#include "device/tiered_array.h"

namespace shardfit {

// Fills `into` with the entries of `array` for those `elements` of a tensor. For 8-bit moments they are whole blocks,
// or end with the tensor. Throws UserError if the files have them in neither width.
void read_in_any_width(const StateReader& reader, const StateArray& array, const std::string& tensor, Range elements,
                       std::span<std::byte> into);

}  // namespace shardfit
