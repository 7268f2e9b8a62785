// encode MODEL_FOLDER [TOKENS SPECIAL_TOKENS]: answers each line of JSON on stdin with a line of JSON. A string gives
// its ids, and a list of ids gives its text. An object gives what the tokenizer says of itself, and saves it into the
// folder under "save", if there is one. The two optional arguments are tokens to add, with commas between them.
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "tokenizer/tokenizer.h"

int main(int argc, char** argv) {
  using nlohmann::json;
  try {
    if (argc != 2 && argc != 4)
      throw shardfit::UserError("usage: encode MODEL_FOLDER [TOKENS SPECIAL_TOKENS] < REQUESTS.jsonl");
    std::ios::sync_with_stdio(false);
    const auto tokens = [&](int i) { return shardfit::split_list(i < argc ? argv[i] : ""); };
    const shardfit::Tokenizer tokenizer(argv[1], tokens(2), tokens(3));
    for (std::string line; std::getline(std::cin, line);) {
      const json request = json::parse(line);
      if (request.is_array()) {
        std::cout << json(tokenizer.decode(request.get<std::vector<int32_t>>())) << '\n';
      } else if (request.is_object()) {
        if (request.contains("save")) tokenizer.save(request["save"].get<std::string>());
        const auto& [bos, eos, pad] = tokenizer.special_tokens();
        const auto& [leading, trailing, add_bos_token] = tokenizer.framing();
        std::cout << json{{"size", tokenizer.size()},
                          {"roles", {bos, eos, pad}},
                          {"leading", leading},
                          {"trailing", trailing},
                          {"add_bos_token", add_bos_token},
                          {"named_tokens", tokenizer.named_tokens()},
                          {"chat_templates", tokenizer.chat_templates()}}
                  << '\n';
      } else {
        std::vector<int32_t> ids;
        tokenizer.encode(request.get_ref<const std::string&>(), ids);
        std::cout << json(ids) << '\n';
      }
    }
    return shardfit::kExitDone;
  } catch (const std::exception& error) {
    shardfit::log_error(error.what());
    return shardfit::exit_status(error);
  }
}
