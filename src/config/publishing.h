// Where a run's log and its result go beyond the output folder: experiment trackers, and hubs.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

Section publishing_keys(bool is_swift);

// Reads report_to, and the keys of the trackers that it names.
void read_trackers(Settings& settings, OutputSettings& output, Problems& problems);

// The space-separated keys that read_upload() reads.
constexpr std::string_view kUploadKeys = "push_to_hub hub_model_id hub_private_repo hub_revision";

// A repository on ModelScope is given the prefix ms::, and one on Hugging Face none. `prefers_modelscope` is for a name
// that is written without hf:: or ms::.
std::string upload_name(const std::string& written, bool prefers_modelscope);

// `folder` names the repository, where the job does not.
UploadSettings read_upload(Settings& settings, const Path& folder, bool prefers_modelscope);

}  // namespace shardfit::config
