#include "tokenizer/saving.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_text.h"

namespace shardfit {
namespace {

constexpr const char* kAddedTokensFile = "added_tokens.json";

// In the order of their ids, since `tokenizers` numbers them as it reads them.
std::string added_tokens_list(const Pipeline& pipeline) {
  std::vector<const AddedToken*> tokens;
  tokens.reserve(pipeline.added_tokens.size());
  for (const auto& [content, token] : pipeline.added_tokens) tokens.push_back(&token);
  std::ranges::stable_sort(tokens, {}, &AddedToken::id);
  Json list = Json::array();
  for (const AddedToken* token : tokens) {
    list.push_back({{"id", token->id},
                    {"content", token->content},
                    {"single_word", token->single_word},
                    {"lstrip", token->lstrip},
                    {"rstrip", token->rstrip},
                    {"normalized", token->normalized},
                    {"special", token->special}});
  }
  return list.dump(2);
}

// Sets a member, a list or null so far, of the object that the valid JSON `text` holds, and keeps every other byte. A
// parsed tokenizer.json would take ten times its size, in a rank whose memory is planned.
void set_member(std::string& text, const std::string& quoted_key, const std::string& value) {
  const std::string_view all = text;
  for (std::size_t at = all.find('{') + 1; at < all.size();) {
    const bool opens = all[at] == '{' || all[at] == '[' || all[at] == '"';
    const std::string_view item = all.substr(at, opens ? size_of_json_value(all.substr(at)) : 1);
    at = all.find_first_not_of(" \t\r\n", at + item.size());
    if (item != quoted_key || !all.substr(at).starts_with(':')) continue;
    const std::size_t start = all.find_first_not_of(" \t\r\n", at + 1);
    const std::size_t size =
        all[start] == '[' ? size_of_json_value(all.substr(start)) : std::string_view("null").size();
    text.replace(at + 1, start + size - at - 1, " " + value);
    return;
  }
  text.insert(text.find('{') + 1, quoted_key + ": " + value + ",");
}

}  // namespace

void save_vocabulary(const Path& source, const Pipeline& pipeline, const std::vector<NewToken>& new_tokens,
                     const Path& into) {
  for (const std::string& name : vocabulary_files(source)) {
    std::string content = read_file(source / name);
    if (name == "tokenizer.json" && !new_tokens.empty())
      set_member(content, R"("added_tokens")", added_tokens_list(pipeline));
    write_file(into / name, content);
  }
  const bool had_list = is_there(source / kAddedTokensFile);
  if (new_tokens.empty()) {
    if (had_list) write_file(into / kAddedTokensFile, read_file(source / kAddedTokensFile));
    return;
  }
  Json ids = had_list ? read_json_object(source / kAddedTokensFile) : Json::object();
  for (const NewToken& token : new_tokens) ids[token.text] = token.id;
  write_json(into / kAddedTokensFile, ids);
}

}  // namespace shardfit
