// What `shardfit doctor` found, as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "hardware/checkup.h"

namespace shardfit {

// The message in which a rank tells the others. Decoding throws RunError.
std::string encode_checkup(const Checkup& checkup);
Checkup decode_checkup(const std::string& text);

// Each rate is the worst of any of them.
Rates slowest_rates(const std::vector<Checkup>& ranks);

int64_t count_failures(const std::vector<Checkup>& ranks);

// `ranks` are in rank order. `stored` are the files that the rates went to.
std::string checkup_text(const std::vector<Checkup>& ranks, const std::vector<std::string>& stored);
std::string checkup_json(DeviceKind kind, const std::vector<Checkup>& ranks, const std::vector<std::string>& stored);

}  // namespace shardfit
