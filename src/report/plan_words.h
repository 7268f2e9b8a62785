// How plans word their figures.
#pragma once

#include <string>
#include <string_view>

#include "plan/plan.h"

namespace shardfit {

// Broken between words, with later lines indented as far as `lead`. Ends with a newline.
std::string wrapped(std::string_view lead, const std::string& sentence);

std::string count_text(int64_t count);       // "8.19B"
std::string seconds_text(double seconds);    // "0.52 s"
std::string time_span_text(double seconds);  // "2 h 10 min"
std::string rate_text(double rate);          // To three digits, as it is an estimate: "12,300".
std::string hardware_text(const Hardware& hardware);

// The time of the whole run or, where its length is not known, that of so many samples.
constexpr int64_t kSamplesOfUnknownRun = 10'000;
double seconds_to_show(const Plan& plan);

}  // namespace shardfit
