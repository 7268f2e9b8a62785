#include "report/python_json.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <istream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace shardfit {
namespace {

using nlohmann::json;
using Event = json::parse_event_t;

// Passes text through in pieces, with null for Python's three words where they stand outside strings.
class NonFiniteFilter {
 public:
  void feed(std::string_view text, std::string& out) {
    for (const char letter : text) {
      if (!in_string_ && (letter == '-' || std::isalpha(static_cast<unsigned char>(letter)) != 0)) {
        if (word_.size() > kLongestWord) flush(out);
        word_ += letter;
        continue;
      }
      if (!word_.empty()) flush(out);
      out += letter;
      if (letter == '"' && !escaped_) in_string_ = !in_string_;
      escaped_ = in_string_ && letter == '\\' && !escaped_;
    }
  }

  void flush(std::string& out) {
    out += word_ == "NaN" || word_ == "Infinity" || word_ == "-Infinity" ? "null" : word_;
    word_.clear();
  }

 private:
  static constexpr std::size_t kLongestWord = 9;

  std::string word_;
  bool in_string_ = false;
  bool escaped_ = false;
};

class FilteredFile : public std::streambuf {
 public:
  explicit FilteredFile(const Path& path) : file_(File::open_for_reading(path)), size_(file_.size()) {}

 private:
  int_type underflow() override {
    text_.clear();
    while (text_.empty() && offset_ < size_) {
      std::string chunk(std::min<int64_t>((size_ - offset_).count, 1 << 16), '\0');
      file_.read_at(offset_, chunk.data(), {std::ssize(chunk)});
      offset_ += {std::ssize(chunk)};
      filter_.feed(chunk, text_);
      if (offset_ == size_) filter_.flush(text_);
    }
    setg(text_.data(), text_.data(), text_.data() + text_.size());
    return text_.empty() ? traits_type::eof() : traits_type::to_int_type(text_.front());
  }

  File file_;
  Bytes size_;
  Bytes offset_;
  NonFiniteFilter filter_;
  std::string text_;
};

// "line 3, column 7", from nlohmann's "[id] parse error at line 3, column 7: the cause; last read: <any bytes>".
std::string_view place_of(std::string_view message) {
  const std::size_t start = std::min(message.find("line "), message.size());
  return message.substr(start, message.find(':', start) - start);
}

}  // namespace

json read_trainer_state(const Path& path, const RecordVisitor& visit) {
  const auto refuse = [&path](std::string_view problem) {
    return UserError(fmt::format("{}: {}. Check that this is a whole trainer_state.json.", path.string(), problem));
  };
  bool in_history = false;
  int64_t records = 0;
  const auto on_event = [&](int depth, Event event, json& value) {
    if (depth > kMaxJsonDepth) throw refuse(fmt::format("values are nested more than {} deep", kMaxJsonDepth));
    if (depth == 0 && (event == Event::array_start || event == Event::value)) throw refuse("this is not a JSON object");
    if (depth == 1 && event == Event::key) in_history = value == "log_history";
    if (depth == 1 && in_history && event == Event::object_start) throw refuse("log_history is not a list");
    if (depth != 2 || !in_history) {
      return event != Event::array_start || in_history;  // No other list is needed, and long ones parse slowly.
    }
    if (event == Event::object_start) return true;
    ++records;
    if (event != Event::object_end) throw refuse(fmt::format("record {} of log_history is not an object", records));
    visit(value);
    return false;
  };
  FilteredFile file(path);
  std::istream stream(&file);
  try {
    json state = json::parse(stream, on_event);
    if (!state.contains("log_history") || !state["log_history"].is_array()) throw refuse("it has no log_history list");
    return state;
  } catch (const json::parse_error& error) {
    throw refuse(fmt::format("this is not valid JSON at {}", place_of(error.what())));
  } catch (const json::out_of_range&) {
    throw refuse("a number is too large for a double");
  }
}

json parse_record(std::string_view line) {
  std::string text;
  NonFiniteFilter filter;
  filter.feed(line, text);
  filter.flush(text);
  const auto flat = [](int depth, Event event, json& /*value*/) {
    return depth == 0 || (event != Event::array_start && event != Event::object_start);
  };
  json record = json::parse(text, flat, /*allow_exceptions=*/false);
  return record.is_object() ? record : json();
}

std::string json_text(const json& value, int indent) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
}

}  // namespace shardfit
