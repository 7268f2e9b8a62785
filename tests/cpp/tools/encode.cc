// encode MODEL_FOLDER: answers each line of JSON on stdin with a line of JSON. A string gives its ids, and a list of
// ids gives its text.
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "tokenizer/tokenizer.h"

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw shardfit::UserError("usage: encode MODEL_FOLDER < STRINGS.jsonl");
    std::ios::sync_with_stdio(false);
    const shardfit::Tokenizer tokenizer(argv[1]);
    for (std::string line; std::getline(std::cin, line);) {
      const nlohmann::json request = nlohmann::json::parse(line);
      if (request.is_array()) {
        std::cout << nlohmann::json(tokenizer.decode(request.get<std::vector<int32_t>>())) << '\n';
      } else {
        std::vector<int32_t> ids;
        tokenizer.encode(request.get_ref<const std::string&>(), ids);
        std::cout << nlohmann::json(ids) << '\n';
      }
    }
    return shardfit::kExitDone;
  } catch (const std::exception& error) {
    shardfit::log_error(error.what());
    return shardfit::exit_status(error);
  }
}
