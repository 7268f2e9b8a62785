// JSON from data files: read within fixed limits, and written as Python writes it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json_text.h"

namespace shardfit {

// Strict JSON, whose numbers keep their spellings. Throws JsonFault.
Json parse_data_json(std::string_view text);

// Also takes what Python prints and people leave behind: single quotes, tuples, True, False, None, NaN (as null) and a
// comma before a closing bracket. Throws the JsonFault of the strict reading.
Json parse_loose_json(std::string_view text);

// Python's json.dumps(value, indent=indent, ensure_ascii=False), with numbers as they were spelled.
std::string python_json(const Json& value, std::optional<int> indent = std::nullopt);

// Turns each 1.50 into the 1.5 that Python would read.
void forget_spellings(Json& value);

// Of a number or a boolean, or a string that spells either.
std::optional<double> number_of(const Json& value);

// Without the members that are null, at any depth.
Json without_nulls(const Json& value);

// The member of that name; null if there is none, or if `value` is no object.
const Json& member(const Json& value, std::string_view name);

// Whether `written` is `name`, but for case and the spaces around it.
bool same_name(std::string_view written, std::string_view name);

// Null, "", [] or {}.
bool is_blank(const Json& value);

}  // namespace shardfit
