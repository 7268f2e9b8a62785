// The layouts that experts have in weight files and in adapters' files.
#pragma once

#include <vector>

#include "weights/weight_files.h"
#include "weights/weight_index.h"

namespace shardfit {

// Gives each ExpertsSpec the layout that the files have, and its router's preferences. Throws UserError.
void fit_experts(const Path& folder, const FolderEntries& stored, ModelSpec& spec);

// A stored matrix of that many columns, read column by column.
StoredTensor transposed(const StoredTensor& matrix, int64_t columns);

// Equal matrices of `columns` columns, one below the other. Each run of `diagonal` of them forms a block diagonal.
StoredTensor stacked(std::vector<StoredTensor> matrices, int64_t columns, int64_t diagonal);

}  // namespace shardfit
