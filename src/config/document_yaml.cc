#include <fmt/core.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "base/error.h"
#include "config/document.h"
#include "config/hub_access.h"

namespace shardfit::config {
namespace {

std::size_t line_of(const YAML::Mark& mark) { return mark.line + 1; }

// Events rather than YAML::Node, which hides repeated keys and can hold cycles.
class YamlEvents : public YAML::EventHandler {
 public:
  explicit YamlEvents(TreeBuilder& tree) : tree_(tree) {}

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { leaf({}, mark, anchor); }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& text) override {
    leaf(scalar("", "", text), mark, anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchored_.find(anchor);
    if (found == anchored_.end()) throw YAML::ParserException(mark, "an alias stands inside its own anchor");
    tree_.add(found->second, line_of(mark));
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Value::Kind::kList, mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Value::Kind::kMap, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  void leaf(Value value, const YAML::Mark& mark, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchored_[anchor] = value;
    tree_.add(std::move(value), line_of(mark));
  }
  void open(Value::Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    tree_.open(kind, line_of(mark));
    open_anchors_.push_back(anchor);
  }
  void close() {
    if (open_anchors_.back() != YAML::NullAnchor) anchored_[open_anchors_.back()] = tree_.innermost();
    open_anchors_.pop_back();
    tree_.close();
  }

  TreeBuilder& tree_;
  std::map<YAML::anchor_t, Value> anchored_;
  std::vector<YAML::anchor_t> open_anchors_;
};

// Called once the text is known to be broken: the parser notices these slips late, and blames something else.
void throw_if_a_colon_is_mistyped(const std::string& text, const Source& source) {
  std::istringstream lines(text);
  std::size_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const std::size_t end = line.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_");
    if (end == 0 || end == std::string::npos) continue;
    const std::string_view rest = std::string_view(line).substr(end);
    const char* slip = nullptr;
    if (rest.size() > 1 && rest[0] == ':' && rest[1] != ' ' && rest[1] != '\t') slip = "no space after its colon";
    if (rest.starts_with(":\u00A0")) slip = "a no-break space after its colon";
    if (rest.starts_with("\uFF1A")) slip = "a full-width colon";
    if (rest.starts_with('=')) slip = "= in place of a colon";
    if (slip == nullptr) continue;
    throw UserError(
        fmt::format("{}: this is not valid YAML: the key has {}. Write `key: value`.", source.origin(number), slip));
  }
}

}  // namespace

Value parse_yaml_document(const std::string& text, const Source& source, Problems& problems) {
  hide_secrets_in(text);
  // yaml-cpp lets a quote that is never closed swallow the rest of a file, unless it meets the end of a document.
  std::istringstream stream(text + (text.ends_with('\n') ? "...\n" : "\n...\n"));
  try {
    YAML::Parser parser(stream);
    Value result;
    // Bounded, because yaml-cpp finds empty documents without end in text that it cannot get past.
    constexpr int kMaxDocuments = 8;
    for (int documents = 0; documents < kMaxDocuments; ++documents) {
      TreeBuilder tree(source, problems);
      YamlEvents events(tree);
      if (!parser.HandleNextDocument(events)) return result;
      Value document = tree.take();
      if (document.kind == Value::Kind::kNull) continue;
      if (!document.is_map() || result.kind != Value::Kind::kNull) throw_if_a_colon_is_mistyped(text, source);
      if (result.kind != Value::Kind::kNull) {
        throw UserError(fmt::format(
            "{}: a second YAML document starts here. Remove the `---` or check the indentation.", document.origin));
      }
      result = std::move(document);
    }
    throw UserError(fmt::format("{}: this is not valid YAML. Look for a stray comma or `---`.", source.name));
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::DOC_IN_SCALAR) {
      throw UserError(fmt::format("{}: this is not valid YAML: a quote is never closed. Close it.", source.name));
    }
    throw_if_a_colon_is_mistyped(text, source);
    const std::size_t last_line = std::max<std::size_t>(1, std::ranges::count(text, '\n') + !text.ends_with('\n'));
    throw UserError(fmt::format("{}: this is not valid YAML: {}. Correct it at or just before that line.",
                                source.origin(std::min(line_of(error.mark), last_line)), printable(error.msg)));
  }
}

}  // namespace shardfit::config
