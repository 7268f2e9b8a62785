#include "rows/media_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>

#include "base/text.h"
#include "rows/conversation.h"
#include "rows/json_value.h"
#include "rows/texts.h"

namespace shardfit {
namespace {

using MediaWords = std::span<const std::string_view>;

constexpr std::array<std::string_view, 11> kImageEndings = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp",
                                                            ".tif", ".tiff", ".ppm", ".avif", ".heic"};
constexpr std::array<std::string_view, 10> kPlayedEndings = {".mp4", ".mov", ".avi", ".mkv",  ".webm",
                                                             ".wav", ".mp3", ".m4a", ".flac", ".ogg"};

// In the names of fields. An answer, too, may end in a file's name.
constexpr std::array<std::string_view, 5> kImageNames = {"image", "img", "photo", "picture", "screenshot"};
constexpr std::array<std::string_view, 2> kPlayedNames = {"video", "audio"};
constexpr std::array<std::string_view, 3> kAnyFileNames = {"file", "path", "url"};

bool has_media_ending(std::string_view text, MediaWords endings) {
  constexpr std::size_t kLongestPath = 4096;
  if (text.size() > kLongestPath) return false;
  const std::string name = lower(trim(text.substr(0, text.find('?'))));
  return std::ranges::any_of(endings, [&name](std::string_view ending) { return name.ends_with(ending); });
}

std::string field_with_media(const Json& row, MediaWords names, MediaWords endings) {
  if (!row.is_object()) return "";
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    const std::string name = lower(key);
    const auto is_in_name = [&name](std::string_view word) { return contains(name, word); };
    const bool is_of_kind = std::ranges::any_of(names, is_in_name);
    if (!is_of_kind && std::ranges::none_of(kAnyFileNames, is_in_name)) continue;
    const Json& item = value.is_array() && !value.empty() ? value.front() : value;
    const Json& path = item.is_object() ? member(item, "path") : item;
    if (is_of_kind && member(item, "bytes").is_string()) return key;
    if (path.is_string() && has_media_ending(path.get_ref<const std::string&>(), endings)) return key;
  }
  return "";
}

bool has_played_tag(const Json& value) {
  if (value.is_structured()) return std::any_of(value.begin(), value.end(), has_played_tag);
  if (!value.is_string()) return false;
  const std::string& text = value.get_ref<const std::string&>();
  return contains(text, "<video>") || contains(text, "<audio>");
}

}  // namespace

bool names_image_file(std::string_view text) { return has_media_ending(text, kImageEndings); }

std::string field_with_image(const Json& row) { return field_with_media(row, kImageNames, kImageEndings); }

void refuse_tagged_media(const Json& row) {
  const std::string name = field_with_media(row, kPlayedNames, kPlayedEndings);
  if (name.empty() || !has_played_tag(row)) return;
  throw BadRow(fmt::format("it has {}, and video and audio{}", in_quotes(name), kNeverTrainedOn));
}

}  // namespace shardfit
