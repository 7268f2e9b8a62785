// Small string helpers. Case and white space mean ASCII.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardfit {

std::string_view trim(std::string_view text);
std::string lower(std::string_view text);

// The trimmed, non-empty items of a list such as "a, b".
std::vector<std::string> split_list(std::string_view text, char separator = ',');
std::string join(const std::vector<std::string>& items, std::string_view separator = ", ");

// "a, b, c and 4 more".
std::string first_few(std::vector<std::string> items, std::size_t most);

// The whole of `text` as a decimal integer.
std::optional<std::int64_t> parse_integer(std::string_view text);

// 1234567 gives "1,234,567".
std::string with_commas(std::int64_t number);

// "1 row", "2,000 rows".
std::string counted(std::int64_t number, std::string_view noun);

// ` Did you mean "x"?` for the known word that `word` is most likely a slip for; empty if none is close.
std::string did_you_mean(std::string_view word, const std::vector<std::string>& known);

// A user's text for a message: in quotes, cut to `limit` bytes, control characters escaped.
std::string in_quotes(std::string_view text, std::size_t limit = 80);

// The value of an environment variable that is set and not empty.
std::optional<std::string> environment(const char* name);

}  // namespace shardfit
