// Where an image is. A source is an absolute path, a data: address that holds the bytes, or an address on the web.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/files.h"

namespace shardfit {

constexpr std::string_view kInlineImageStart = "data:;base64,";

inline bool is_inline_image(std::string_view source) { return source.starts_with("data:"); }
bool is_web_image(std::string_view source);

// The source of a path, an address or bare base64. A relative path is taken from the first of `folders` that has it, or
// else from the first; an empty folder is the working one. With `stays_inside`, throws BadRow for a path that leaves
// them.
std::string locate_image(std::string_view written, std::span<const Path> folders, bool stays_inside = false);

// For a message: without the bytes, and without what follows an address's path, where a key may be.
std::string image_name(std::string_view source);

// Differs once the file is changed or gone. 0 for what is no file.
int64_t image_stamp(std::string_view source);

}  // namespace shardfit
