// YAML and JSON text to Values. Broken syntax throws UserError; a repeated key is added to `problems`.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/files.h"
#include "config/problems.h"

namespace shardfit::config {

// Where a text comes from.
struct Source {
  std::string name;
  bool has_lines = true;  // False for text inside another setting, all of which has that setting's origin.

  std::string origin(std::size_t line) const;
};

// A file of at most 1 MiB, as UTF-8 with \n line ends and no byte-order mark.
std::string read_text_file(const Path& path);

// The same, for YAML or JSON.
std::string read_settings_text(const Path& path);

Value parse_yaml_document(const std::string& text, const Source& source, Problems& problems);

// Also takes comments and trailing commas, as DeepSpeed does.
Value parse_json_document(std::string text, const Source& source, Problems& problems);

// Makes one tree from a parser's events, within limits on depth and size. Lines count from 1.
class TreeBuilder {
 public:
  TreeBuilder(const Source& source, Problems& problems) : source_(source), problems_(problems) {}

  // In a map, keys and values are added in turn.
  void add(Value value, std::size_t line);
  void open(Value::Kind kind, std::size_t line);
  const Value& innermost() const { return open_.back().value; }
  void close();

  Value take() { return std::move(root_); }

 private:
  struct Container {
    Value value;
    bool has_key = false;
    Value key{};                                            // Waits for its value.
    std::unordered_map<std::string, std::size_t> places{};  // Of a map's items.
  };

  void count(const Value& value, std::size_t line, std::size_t depth);
  void attach(Value value);

  const Source& source_;
  Problems& problems_;
  std::vector<Container> open_;
  Value root_;
  std::size_t values_ = 0;
  std::size_t text_bytes_ = 0;
};

}  // namespace shardfit::config
