// Quantised checkpoints keep a matrix's codes under its name, and its scales under other names. These functions fold
// each such set into one entry with the matrix's own shape and a Coding. They throw UserError.
#pragma once

#include "weights/weight_files.h"

namespace shardfit {

void fold_bitsandbytes(FolderEntries& entries);  // 4-bit and LLM.int8.
void fold_fp8(FolderEntries& entries);           // e4m3, with a scale for each block, row or matrix.
void fold_mxfp4(FolderEntries& entries);         // gpt-oss's experts.

}  // namespace shardfit
