// Changes that are made to text before it is cut into words.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/pattern.h"

namespace shardfit {

// The result views `text` or `storage`, and `text` does not view `storage`.
using TextChange = std::function<std::string_view(std::string_view text, std::string& storage)>;

TextChange prepending(std::string prefix);  // Leaves an empty text empty.
TextChange replacing(std::string from, std::string to);
TextChange replacing(Pattern from, std::string to);

// `from` is not empty. Throws UserError if the result outgrows the 31 bits of an offset.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

using Normalizer = std::vector<TextChange>;

std::string_view normalize(const Normalizer& normalizer, std::string_view text, std::string& storage);

}  // namespace shardfit
