#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/json_text.h"
#include "base/text.h"
#include "config/document.h"
#include "config/hub_access.h"

namespace shardfit::config {
namespace {

// Overwrites comments (#, // and /* */) and trailing commas with spaces, so that every position stays the same.
void blank_comments_and_trailing_commas(std::string& text) {
  std::size_t comma = std::string::npos;  // Set while only blanks have followed one.
  for (std::size_t at = 0; at < text.size();) {
    const std::string_view token = json_token(std::string_view(text).substr(at));
    const auto start = text.begin() + static_cast<std::ptrdiff_t>(at);
    if (token.starts_with('#') || token.starts_with("//") || (token.starts_with("/*") && token.ends_with("*/"))) {
      std::replace_if(
          start, start + std::ssize(token), [](char letter) { return letter != '\n'; }, ' ');
    } else if (!trim(token).empty()) {
      if ((token == "}" || token == "]") && comma != std::string::npos) text[comma] = ' ';
      comma = token == "," ? at : std::string::npos;
    }
    at += token.size();
  }
}

// Events rather than a Json value, which has no lines and hides repeated keys.
class JsonEvents : public Json::json_sax_t {
 public:
  JsonEvents(const std::string& text, const Source& source, TreeBuilder& tree)
      : text_(text), source_(source), tree_(tree), stream_(text) {}

  void parse() { Json::sax_parse(stream_, this); }

  bool null() override { return add({}); }
  bool boolean(bool value) override { return add_text(value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override { return add_text(std::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override { return add_text(std::to_string(value)); }
  bool number_float(number_float_t /*value*/, const string_t& text) override { return add_text(text); }
  bool string(string_t& text) override { return add_text(text); }
  bool key(string_t& text) override { return add_text(text); }
  bool binary(binary_t& /*value*/) override { return false; }  // Not in JSON text.
  bool start_object(std::size_t /*size*/) override { return open(Value::Kind::kMap); }
  bool start_array(std::size_t /*size*/) override { return open(Value::Kind::kList); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool parse_error(std::size_t byte, const std::string& /*token*/, const Json::exception& error) override {
    const std::string name = source_.has_lines ? source_.name : source_.name + ": inline JSON";
    throw_json_error(text_, name, byte, error.what());
  }

 private:
  // The line of the last character that the parser has read.
  std::size_t line() {
    const auto read = static_cast<std::size_t>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in));
    for (; counted_ + 1 < read; ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }
  bool add(Value value) {
    tree_.add(std::move(value), line());
    return true;
  }
  bool add_text(std::string text) { return add(scalar("", "", std::move(text))); }
  bool open(Value::Kind kind) {
    tree_.open(kind, line());
    return true;
  }
  bool close() {
    tree_.close();
    return true;
  }

  const std::string& text_;
  const Source& source_;
  TreeBuilder& tree_;
  std::istringstream stream_;
  std::size_t counted_ = 0;
  std::size_t line_ = 1;
};

}  // namespace

Value parse_json_document(std::string text, const Source& source, Problems& problems) {
  blank_comments_and_trailing_commas(text);
  hide_secrets_in(text);
  TreeBuilder tree(source, problems);
  JsonEvents(text, source, tree).parse();
  return tree.take();
}

}  // namespace shardfit::config
