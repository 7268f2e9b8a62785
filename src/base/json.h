// JSON files. Include <nlohmann/json.hpp> where values are used; it is slow to compile, so headers do without.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/files.h"

namespace shardfit {

// Objects keep their keys in order, and find one by linear search. For thousands of keys use nlohmann::json.
using Json = nlohmann::ordered_json;

constexpr int kMaxJsonDepth = 100;

// Takes linear time. Throws UserError with `source`, line and column. Allows a byte-order mark and comments.
Json parse_json(std::string_view text, const std::string& source);

// Reads a file of settings, at most 16 MiB, that must hold one object. Throws UserError.
Json read_json_object(const Path& path);

// Indented, and replaced atomically.
void write_json(const Path& path, const Json& value);

// The UserError for a syntax error that nlohmann reported as `reason`, at the 1-based `byte` of `text`.
[[noreturn]] void throw_json_error(std::string_view text, const std::string& source, std::size_t byte,
                                   std::string_view reason);

}  // namespace shardfit
