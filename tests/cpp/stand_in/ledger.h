// What a process has asked of its card, as lines of JSON in $STAND_IN_FOLDER/PID.jsonl.
//
// A line is written at each wait of the host and at exit. It holds the counts since the line before, so the lines of
// two waits for the loss enclose one step.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace stand_in {

constexpr int kFaultStatus = 86;

// `group` is "calls" for kernels, products and collectives, "copies", "bytes", or "other".
void count(std::string_view group, std::string_view name, int64_t amount = 1);

// The calling thread blocks in the function of that name.
void note_wait(std::string_view function);

// Prints "stand-in: " and the rule that was broken, and exits with kFaultStatus. No caller can swallow that.
[[noreturn]] void fail(const std::string& fault);

}  // namespace stand_in
