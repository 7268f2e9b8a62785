// Tells whether a job has the data and the model of a checkpoint, and if not, what has changed.
#pragma once

#include <optional>
#include <string>

#include "launch/engine.h"
#include "output/manifest.h"

namespace shardfit {

// All but `base`. Reads every token. Throws UserError.
Fingerprint fingerprint_of(const PreparedJob& prepared);

// A collective, in which the ranks read the model's weights once between them. For LoRA, only the frozen ones.
Facts base_checksums(const PreparedJob& prepared, int rank, int ranks, const ShareText& share);

// The trained tensors, adapters included.
std::vector<TensorSpec> trained_tensors(const PreparedJob& prepared);

// Each gives a clause that names the difference, if there is one.
std::optional<std::string> changed_rows(const RowsFingerprint& saved, const RowsFingerprint& now);
std::optional<std::string> changed_config(const Facts& saved, const Facts& now);
std::optional<std::string> changed_tuning(const Facts& saved, const Facts& now);
std::optional<std::string> changed_base(const Facts& saved, const Facts& now);

}  // namespace shardfit
