// JSON as Python writes it, where NaN, Infinity and -Infinity may stand for numbers. Each is read as null.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/files.h"

namespace shardfit {

using RecordVisitor = std::function<void(const nlohmann::json& record)>;

// Reads a trainer_state.json of any size in constant memory: `visit` gets each record of log_history, and the result
// has the other fields, without any lists. Throws UserError.
nlohmann::json read_trainer_state(const Path& path, const RecordVisitor& visit);

// One line of a log, without any lists or objects within it. Null unless it is a whole JSON object.
nlohmann::json parse_record(std::string_view line);

// `value` on one line, or indented. Bytes that are not UTF-8, as a path may have, are replaced.
std::string json_text(const nlohmann::json& value, int indent = -1);

}  // namespace shardfit
