// The input is a folder of tokenizer files, each after a line "@@" and its name. What comes before them is encoded.
#include "tokenizer/tokenizer.h"

#include <algorithm>
#include <array>

#include "fuzz.h"

namespace shardfit {
namespace {

constexpr std::string_view kMark = "\n@@";
constexpr std::array<std::string_view, 11> kNames = {
    "tokenizer.json", "tokenizer.model",   "ice_text.model",        "qwen.tiktoken",
    "vocab.json",     "merges.txt",        "tokenizer_config.json", "special_tokens_map.json",
    "config.json",    "added_tokens.json", "chat_template.jinja"};

// Returns the text before the files.
std::string_view unpack(std::string_view input, const fuzz::Folder& folder) {
  for (std::size_t at = 0; (at = input.rfind(kMark)) != std::string_view::npos; input = input.substr(0, at)) {
    const std::string_view file = input.substr(at + kMark.size());
    const std::string_view name = file.substr(0, file.find('\n'));
    if (name.size() < file.size() && std::ranges::count(kNames, name) > 0) {
      folder.write(name, file.substr(name.size() + 1));
    }
  }
  return input;
}

void read(std::string_view input) {
  const fuzz::Folder folder;
  const std::string_view text = unpack(input, folder);
  const Tokenizer tokenizer(folder.path(), {"a new token"}, {"<new>"});
  std::vector<int32_t> ids;
  tokenizer.encode("Hello, wörld!  12 3\n\t你好<new>e\u0301 a new token", ids);
  tokenizer.encode(text, ids);
  for (const int32_t id : ids) SHARDFIT_ASSERT(id >= 0 && id < tokenizer.size());
  for (int32_t id = -1; id < 20; ++id) ids.push_back(id);
  ids.push_back(tokenizer.size());
  tokenizer.decode(ids);
}

}  // namespace
}  // namespace shardfit

int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  return shardfit::fuzz::accept_or_refuse([&] { shardfit::read(shardfit::fuzz::as_text(data, size)); });
}
