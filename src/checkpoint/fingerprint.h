// Tells whether a job has the data and the model of a checkpoint, and if not, what has changed.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/manifest.h"
#include "launch/engine.h"

namespace shardfit {

// All but `base` and `inputs`. Reads every token. Throws UserError.
Fingerprint fingerprint_of(const PreparedJob& prepared);

// A collective, in which the ranks read the model's weights once between them. For LoRA, only the frozen ones.
Facts base_checksums(const PreparedJob& prepared, int rank, int ranks, const ShareText& share);

// The files that the job's rows are made from: its data, the registry of data sets, and the model's tokenizer.
std::set<Path> input_files(const PreparedJob& prepared);
Facts input_checksums(const PreparedJob& prepared);  // By the last part of the path. Reads them whole.

// Of the weights of the adapter that a job starts from. input_checksums() has it too, under kStartAdapter.
constexpr const char* kStartAdapter = "/adapter";  // No file has this name.
std::string adapter_checksum(const Path& folder);

// Of the reference model and adapter that a job names, or empty. input_checksums() has it under kReference.
constexpr const char* kReference = "/reference";
std::string reference_checksum(const PreparedJob& prepared);

// The members of an object, each as JSON text.
Facts facts_in(const Json& object);

// "key was 1 and is 2" for each key that both have, with different values.
std::vector<std::string> changed_settings(const Facts& saved, const Facts& now);

// The trained tensors, adapters included.
std::vector<TensorSpec> trained_tensors(const PreparedJob& prepared);

// Each gives a clause that names the difference, if there is one.
std::optional<std::string> changed_rows(const RowsFingerprint& saved, const RowsFingerprint& now);
std::optional<std::string> changed_config(const Facts& saved, const Facts& now);
std::optional<std::string> changed_tuning(const Facts& saved, const Facts& now);
std::optional<std::string> changed_base(const Facts& saved, const Facts& now);

}  // namespace shardfit
