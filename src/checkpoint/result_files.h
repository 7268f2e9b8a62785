// A folder holds one result: a model or an adapter, with its card. Nothing of an earlier one may stay beside it, where
// it would hide the new one or be mixed with it.
#pragma once

#include "checkpoint/own_files.h"

namespace shardfit {

// Hidden folders within a result's folder.
constexpr const char* kPartialResult = ".partial-model";
constexpr const char* kWholeResult = ".whole-model";  // Complete and on disk, but not yet all in place.

// What is not shardfit's, and must give way to a result with the files `names`.
FileNames displaced_by_result(const OwnFiles& own, const FileNames& names);

// For whoever reads a result: warns if a run has since begun in its folder, and has not replaced it.
// Throws UserError if it was replaced only in part.
void warn_if_superseded(const Path& folder);

// The rest throws RunError.

// Flushes the files in kPartialResult, moves them into place, and removes the earlier result.
void install_result(const Path& folder);

// Completes an install_result() that was killed or that failed, and removes a result that was never complete.
void recover_result(const Path& folder);

// For a run whose result is a checkpoint, once that is saved.
void remove_result(const Path& folder);

}  // namespace shardfit
