#include "config/methods.h"

#include <algorithm>

#include "base/text.h"
#include "config/command_line.h"

namespace shardfit {
namespace {

bool gives_any(const Job& job, std::initializer_list<const char*> keys) {
  return std::ranges::any_of(keys, [&job](const char* key) { return job.given.contains(key); });
}

}  // namespace

void put_gpus_last(std::vector<std::string>& arguments) {
  const auto last = std::find(arguments.rbegin(), arguments.rend(), "--gpus");
  if (last == arguments.rend()) return;
  const auto first_word = last.base();
  const auto end = std::find_if(first_word, arguments.end(), [](const std::string& word) {
    return word.starts_with('-') || word.find_first_of("=/") != std::string::npos || config::has_job_extension(word) ||
           is_there(word);
  });
  if (end == first_word) return;
  std::string cards = join({first_word, end}, " ");
  arguments.erase(first_word - 1, end);
  arguments.emplace_back("--gpus");
  arguments.push_back(std::move(cards));
}

bool has_only_swift_keys(const std::vector<std::string>& arguments) {
  const bool has_file = !arguments.empty() && config::has_job_extension(arguments.front()) &&
                        Path(arguments.front()).filename() != "config.json";
  bool some_are_its_own = false;
  for (const std::string& word : arguments) {
    if (!word.starts_with("--") && word.find('=') == std::string::npos) continue;
    const std::string name = word.substr(0, word.find('=')).substr(word.starts_with("--") ? 2 : 0);
    const bool of_swift = config::keys_of(Dialect::kSwift).honours(name);
    const bool of_llama_factory = config::keys_of(Dialect::kLlamaFactory).honours(name);
    if (name == "config" || (of_llama_factory && !of_swift)) return false;
    some_are_its_own |= of_swift && !of_llama_factory;
  }
  return some_are_its_own && !has_file;
}

bool name_leading_model(std::vector<std::string>& arguments, Dialect dialect) {
  if (arguments.empty()) return false;
  std::string& word = arguments.front();
  std::error_code absent;
  if (Path(word).filename() == "config.json" && is_there(word)) {
    word = std::filesystem::absolute(word).parent_path().string();
  } else if (!std::filesystem::is_directory(word, absent)) {
    const bool is_key = word.starts_with('-') || word.find('=') != std::string::npos;
    if (word.empty() || is_key || config::has_job_extension(word) || is_there(word)) return false;
  }
  word.insert(0, dialect == Dialect::kLlamaFactory ? "model_name_or_path=" : "model=");
  return true;
}

std::vector<MethodFlags> methods_to_compare(const Job& job, Dialect dialect) {
  if (gives_any(job, {"finetuning_type", "tuner_type", "quantization_bit", "quant_bits"})) return {};
  if (dialect == Dialect::kLlamaFactory) {
    return {{"full", {"--finetuning_type", "full"}},
            {"LoRA", {"--finetuning_type", "lora"}},
            {"QLoRA", {"--finetuning_type", "lora", "--quantization_bit", "4"}}};
  }
  return {{"full", {"--tuner_type", "full"}},
          {"LoRA", {"--tuner_type", "lora"}},
          {"QLoRA", {"--tuner_type", "lora", "--quant_method", "bnb", "--quant_bits", "4"}}};
}

std::vector<std::string> precision_flags(const Job& job, DType type) {
  if (gives_any(job, {"bf16", "fp16", "pure_bf16", "torch_dtype", "deepspeed"})) return {};
  return {type == DType::kBFloat16 ? "--bf16" : "--fp16", "true"};
}

PeerCommand peer_command(const std::vector<std::string>& arguments, Dialect dialect) {
  if (dialect != Dialect::kLlamaFactory) {
    const char* module = dialect == Dialect::kSwift       ? "swift.cli.sft"
                         : dialect == Dialect::kSwiftRlhf ? "swift.cli.rlhf"
                                                          : "swift.cli.pt";
    return {"ms-swift", module, arguments};
  }
  PeerCommand command{"LLaMA-Factory", "llamafactory.launcher", {}};
  // After a file, it takes only key=value.
  const bool after_file = !arguments.empty() && config::has_job_extension(arguments.front());
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (!after_file || !word->starts_with("--")) {
      command.arguments.push_back(*word);
      continue;
    }
    std::string key = word->substr(2);
    if (key.find('=') == std::string::npos) {
      key += '=';
      key += word + 1 != arguments.end() && !word[1].starts_with("--") ? *++word : "true";
    }
    command.arguments.push_back(std::move(key));
  }
  return command;
}

}  // namespace shardfit
