#include "rows/row_images.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/text.h"
#include "rows/image_source.h"
#include "rows/json_value.h"
#include "rows/media_files.h"
#include "rows/row_fields.h"

namespace shardfit {
namespace {

constexpr std::array<std::string_view, 2> kImageFields = {"images", "image"};
constexpr std::array<std::string_view, 7> kImagePlaceKeys = {"image",  "image_url", "url",   "path",
                                                             "source", "data",      "base64"};
constexpr std::string_view kPartMark = "\uFDD1";  // On both sides of a number. Unicode keeps it from ever being text.
constexpr std::string_view kPathOpen = "<img>";   // Qwen-VL's way: the path is in the text.
constexpr std::string_view kPathClose = "</img>";
constexpr int64_t kMostImages = 1000;

bool is_image_part(const Json& part) {
  const Json& type = member(part, "type");
  return type == "image" || type == "image_url" || type == "input_image";
}

bool is_message(const Json& value) { return member(value, "role").is_string() || member(value, "from").is_string(); }

// A table's cell holds a list as text. Null if the text spells none.
Json list_in_text(const Json& value) {
  if (!value.is_string() || !trim(value.get_ref<const std::string&>()).starts_with('[')) return nullptr;
  try {
    return parse_loose_json(value.get_ref<const std::string&>());
  } catch (const JsonFault&) {
    return nullptr;
  }
}

bool points_to_image(const Json& value) {
  if (value.is_string()) {
    const std::string& text = value.get_ref<const std::string&>();
    if (contains(text, kImageTag) || contains(text, kPathClose)) return true;
    return text.starts_with("[{") && contains(text, "image") && points_to_image(list_in_text(value));
  }
  if (!value.is_structured()) return false;
  return is_image_part(value) || (is_message(value) && !is_blank(first_field(value, kImageFields))) ||
         std::any_of(value.begin(), value.end(), points_to_image);
}

// Null if there is none.
Json take_field(Json& object, std::string_view name) {
  const Json* found = find_field(object, name);
  for (Json& each : object) {
    if (&each == found) return std::exchange(each, nullptr);
  }
  return nullptr;
}

// Empty for a part that only stands for the next image of the row's list.
std::string written_in(const Json& item) {
  if (item.is_string()) return item.get<std::string>();
  if (item.is_null()) return "";
  if (!item.is_object()) throw BadRow("an image is not a path, an address or base64");
  if (const Json& bytes = member(item, "bytes"); bytes.is_string() && !is_blank(bytes)) {
    return std::string(kInlineImageStart).append(bytes.get_ref<const std::string&>());
  }
  return written_in(first_field(item, kImagePlaceKeys));
}

int64_t count_of(std::string_view text, std::string_view part) {
  int64_t count = 0;
  for (std::size_t at = 0; (at = text.find(part, at)) != std::string_view::npos; at += part.size()) ++count;
  return count;
}

std::string repeated(std::string_view text, int64_t times) {
  std::string all;
  for (; times > 0; --times) all += text;
  return all;
}

// In the middle of a sentence, or in an answer, it may be a word of some markup.
bool has_tag_for_image(const Message& message) {
  const std::string_view text = trim(message.text);
  return !message.is_answer() && (text.starts_with(kImageTag) || text.ends_with(kImageTag));
}

[[noreturn]] void refuse_tag_count(int64_t tags, int64_t images) {
  throw BadRow(fmt::format("it has {} {} tags than images", tags > images ? "more" : "fewer", kImageTag));
}

}  // namespace

bool mentions_images(const Json& row, const DataSource& source) {
  return !is_blank(field(row, source.image_column)) || !is_blank(first_field(row, kImageFields)) ||
         points_to_image(row) || !field_with_image(row).empty();
}

RowImages::RowImages(Json& row, const DataSource& source, const DataSettings& settings, const Path& file)
    : is_active_(true),
      needs_list_(!source.image_column.empty()),
      is_optional_(!needs_list_ && source.formatting != Formatting::kDetected),
      adds_tags_(source.rules.adds_image_tags),
      stays_inside_(source.data.hub.has_value()),
      content_key_(source.tags.content) {
  if (!settings.images.dir.empty()) folders_.push_back(settings.images.dir);
  if (!source.rules.paths_come_first) folders_.push_back(settings.dir);
  folders_.emplace_back();
  if (!stays_inside_) folders_.push_back(file.parent_path());

  const Json& objects = field(row, "objects");
  if (!is_blank(member(objects, "bbox")) || !is_blank(member(objects, "ref"))) {
    throw BadRow(fmt::format(R"(it has "objects", and boxes outside the text{})", kNeverTrainedOn));
  }
  listed_ = sources_in(take_field(row, source.image_column));
  for (const std::string_view name : kImageFields) {
    needs_list_ |= find_field(row, name) != nullptr;
    const Json cell = take_field(row, name);
    if (listed_.empty() && source.image_column.empty()) listed_ = sources_in(cell);
  }
  rejected_ = sources_in(take_field(row, "rejected_images"));
  unread_field_ = field_with_image(row);
  for (Json& value : row) {
    Json list = list_in_text(value);
    if (list.is_array() && points_to_image(list) && is_message(list.front())) value = std::move(list);
    take_parts(value);
  }
}

std::vector<std::string> RowImages::sources_in(const Json& cell) const {
  if (is_blank(cell)) return {};
  const Json parsed = list_in_text(cell);
  const Json& given = parsed.is_array() ? parsed : cell;
  std::vector<std::string> sources;
  const auto add = [&](const Json& item) {
    const std::string written = written_in(item);
    if (!trim(written).empty()) sources.push_back(locate_image(written, folders_, stays_inside_));
  };
  if (given.is_array()) {
    for (const Json& item : given) add(item);
    if (sources.size() < given.size()) throw BadRow("one of its images is null or empty");
  } else {
    add(given);
  }
  return sources;
}

std::vector<std::string> RowImages::files() const {
  std::vector<std::string> found;
  for (const std::vector<std::string>* sources : {&listed_, &rejected_, &in_parts_}) {
    std::ranges::copy_if(*sources, std::back_inserter(found),
                         [](const std::string& source) { return source.starts_with('/'); });
  }
  return found;
}

std::string RowImages::mark_for(std::string source) {
  in_parts_.push_back(std::move(source));
  return fmt::format("{0}{1}{0}", kPartMark, in_parts_.size() - 1);
}

// At the start of a text, or after "Picture 1: ", an image is meant even if its file is missing. Elsewhere it may be
// XML.
void RowImages::take_paths(std::string& text) {
  for (std::size_t open = 0; (open = text.find(kPathOpen, open)) != std::string::npos; ++open) {
    const std::size_t start = open + kPathOpen.size();
    const std::size_t close = text.find(kPathClose, start);
    if (close == std::string::npos) break;
    const std::string_view before = trim(std::string_view(text).substr(0, open));
    const bool leads =
        before.empty() || before.ends_with(kPartMark) || (before.starts_with("Picture ") && before.ends_with(':'));
    std::string source = locate_image(std::string_view(text).substr(start, close - start), folders_, stays_inside_);
    if (is_file(source) || (leads && names_image_file(source))) {
      text.replace(open, close + kPathClose.size() - open, mark_for(std::move(source)));
    }
  }
}

void RowImages::take_parts(Json& value) {
  if (value.is_string() && listed_.empty() && !stays_inside_) take_paths(value.get_ref<std::string&>());
  if (!value.is_structured()) return;
  if (is_message(value)) take_own_list(value);
  for (Json& each : value) {
    if (value.is_array() && is_image_part(each)) {  // Elsewhere it may be the type of a tool's argument.
      std::vector<std::string> sources = sources_in(each);
      needs_list_ |= sources.empty();
      each = {{"type", "text"}, {"text", sources.empty() ? std::string(kImageTag) : mark_for(std::move(sources[0]))}};
    } else {
      take_parts(each);
    }
  }
}

// As Ollama has them. They take the places of the message's tags, or else come first.
void RowImages::take_own_list(Json& message) {
  const std::string_view name = first_name(message, kImageFields);
  const std::string key = message.contains(content_key_) ? content_key_ : "content";
  if (name.empty() || !member(message, key).is_string()) return;
  std::vector<std::string> sources = sources_in(take_field(message, name));
  std::string& text = message[key].get_ref<std::string&>();
  text.insert(0, repeated(kImageTag, std::ssize(sources) - count_of(text, kImageTag)));
  for (std::string& source : sources) text.replace(text.find(kImageTag), kImageTag.size(), mark_for(std::move(source)));
}

// For a row that brings no image. Returns false if its tags call for one.
bool RowImages::accept_without_images(Conversation& conversation, int64_t tags) const {
  if (!unread_field_.empty()) {
    const std::string unread =
        fmt::format(R"(the image in {} is not read, as that field is not named "images")", in_quotes(unread_field_));
    if (tags > 0) throw BadRow(unread);
    conversation.remarks.push_back(unread);
  }
  if (tags == 0) return true;
  if (needs_list_ || std::ranges::any_of(conversation.messages, has_tag_for_image)) return false;
  conversation.remarks.push_back(fmt::format(R"({} stays text, as there is no field "images")", kImageTag));
  return true;
}

void RowImages::place(Conversation& conversation, bool is_rejected) const {
  if (!is_active_) return;
  std::vector<Message>& messages = conversation.messages;
  const std::vector<std::string>& list = is_rejected && !rejected_.empty() ? rejected_ : listed_;
  int64_t tags = 0;
  int64_t parts = 0;
  for (const Message& message : messages) {
    if (contains(message.text, kImageMark)) throw BadRow("its text has the noncharacter U+FDD0");
    tags += count_of(message.text, kImageTag);
    parts += count_of(message.text, kPartMark) / 2;
  }
  if (std::ranges::any_of(messages, [](const Message& message) { return contains(message.text, kPathClose); })) {
    conversation.remarks.push_back(
        fmt::format("{}...{} is not read as an image, and stays text", kPathOpen, kPathClose));
  }
  if (list.empty() && parts == 0 && accept_without_images(conversation, tags)) return;
  if (is_optional_ && tags == 0 && parts == 0) {
    conversation.remarks.push_back(
        fmt::format(R"(the images are not read, as "columns" has no "images" and the text no {})", kImageTag));
  }
  // A list beside parts that have their own sources repeats them.
  const int64_t wanted = tags == 0 && (is_optional_ || parts == std::ssize(list)) ? 0 : std::ssize(list);
  if (tags > wanted || (tags < wanted && tags > 0 && !adds_tags_)) refuse_tag_count(tags, wanted);
  if (wanted + parts > kMostImages) throw BadRow(fmt::format("it has over {} images", with_commas(kMostImages)));
  std::ranges::find_if_not(messages, &Message::is_system)->text.insert(0, repeated(kImageTag, wanted - tags));

  conversation.images.clear();
  std::size_t next = 0;
  for (Message& message : messages) {
    std::string& text = message.text;
    for (std::size_t at = 0; (at = std::min(text.find(kImageTag, at), text.find(kPartMark, at))) != text.npos;) {
      std::size_t end = at + kImageTag.size();
      if (text[at] == kImageTag.front()) {
        conversation.images.push_back(list.at(next++));
      } else {
        const std::size_t start = at + kPartMark.size();
        end = text.find(kPartMark, start);
        const int64_t number = parse_integer(std::string_view(text).substr(start, end - start)).value_or(-1);
        if (end == text.npos || number < 0 || number >= std::ssize(in_parts_)) {
          throw BadRow("its text has the noncharacter U+FDD1");
        }
        conversation.images.push_back(in_parts_[number]);
        end += kPartMark.size();
      }
      text.replace(at, end - at, kImageMark);
    }
  }
  const std::string& arguments = conversation.template_arguments;
  if (!conversation.images.empty() && (contains(arguments, "_pixels\"") || contains(arguments, "\"resized_"))) {
    conversation.remarks.emplace_back(R"(the sizes in "chat_template_kwargs" are not applied to the images)");
  }
}

void mark_images(std::string& text, int64_t images) {
  const int64_t tags = count_of(text, kImageTag);
  if (tags > images) refuse_tag_count(tags, images);
  for (std::size_t at = 0; (at = text.find(kImageTag, at)) != text.npos;)
    text.replace(at, kImageTag.size(), kImageMark);
  text.insert(0, repeated(kImageMark, images - tags));
}

}  // namespace shardfit
