#include "config/command_line.h"

#include <fmt/core.h>

#include "base/text.h"
#include "config/hub_access.h"

namespace shardfit::config {
namespace {

Value setting(std::string name, std::string text) {
  if (text == "null") return {.name = std::move(name), .origin = std::string(kCommandLine)};
  return scalar(std::move(name), kCommandLine, std::move(text));
}

bool is_option(const std::string& word) { return word.starts_with("--") && word.size() > 2; }

class Parser {
 public:
  Parser(const std::vector<std::string>& words, const KeyTable& keys, Problems& problems)
      : words_(words), keys_(keys), problems_(problems) {}

  CommandLine parse() {
    while (next_ < words_.size()) {
      const bool is_first = next_ == 0;
      const std::string& word = words_[next_++];
      if (is_option(word) && word.find('=') == std::string::npos) {
        read_option(word.substr(2));
      } else if (is_option(word) || is_assignment(word)) {
        const std::size_t start = is_option(word) ? 2 : 0;
        const std::size_t equals = word.find('=');
        line_.settings.push_back(setting(word.substr(start, equals - start), word.substr(equals + 1)));
      } else if (line_.job_file.empty() && !word.empty() && !word.starts_with('-') &&
                 (is_first || has_job_extension(word))) {
        line_.job_file = word;
      } else {
        problems_.add(fmt::format("{}: {} belongs to no key. Give one job file, then key=value or --key value; {}.",
                                  kCommandLine, in_quotes(word),
                                  keys_.is_swift ? "put quotes around a value with spaces"
                                                 : "the items of a list have commas between them, and no spaces"));
      }
    }
    return std::move(line_);
  }

 private:
  bool assigns_known_key(const std::string& word) const {
    const std::size_t equals = word.find('=');
    return equals != std::string::npos && keys_.find(word.substr(0, equals)) != nullptr;
  }

  // The name of a job file may hold a `=`, as in runs/lr=1e-4.yaml.
  bool is_assignment(const std::string& word) const {
    std::error_code ignored;
    return assigns_known_key(word) ||
           (word.find('=') != std::string::npos && !std::filesystem::is_regular_file(word, ignored));
  }

  // The flag that --no_NAME switches off, or null.
  const Key* negated_flag(const std::string& name) const {
    if (keys_.find(name) != nullptr || !(name.starts_with("no_") || name.starts_with("no-"))) return nullptr;
    const Key* key = keys_.find(name.substr(3));
    return key != nullptr && key->type == Type::kFlag ? key : nullptr;
  }

  // `key` is null if it is unknown: its words are taken too, so that it gives one message.
  bool takes_several_words(const Key* key) const {
    if (key == nullptr) return keys_.is_swift;
    return key->type == Type::kWords || key->name == "loss_type" ||  // ms-swift can mix several losses.
           (keys_.is_swift && key->role != Role::kHonoured && key->type == Type::kAnything);
  }

  bool has_word() const { return next_ < words_.size() && !words_[next_].starts_with("--"); }

  // Reads `--name`, and the words that are its value.
  void read_option(const std::string& name) {
    if (const Key* negated = negated_flag(name)) {
      line_.settings.push_back(setting(std::string(negated->name), "false"));
      return;
    }
    const Key* key = keys_.find(name);
    const bool may_stand_alone = key == nullptr || key->may_stand_alone();
    bool has_value = has_word();
    if (has_value && may_stand_alone) {
      const bool is_job_file = key != nullptr && has_job_extension(words_[next_]);
      const bool takes_word = key != nullptr && key->type != Type::kFlag;  // A path may hold a `=`.
      const std::string& word = words_[next_];
      has_value = !(takes_word ? assigns_known_key(word) : word.find('=') != std::string::npos) && !is_job_file;
    }
    if (!has_value && !may_stand_alone) {
      problems_.add(fmt::format("{}: --{} needs a value after it.", kCommandLine, printable(name)));
      return;
    }
    Value value = setting(name, has_value ? words_[next_++] : "true");
    while (has_value && takes_several_words(key) && has_word() && !assigns_known_key(words_[next_])) {
      if (value.kind != Value::Kind::kList) {
        value.kind = Value::Kind::kList;
        value.items.push_back(scalar("", kCommandLine, words_[next_ - 1]));
        value.text.clear();
      }
      value.items.push_back(scalar("", kCommandLine, words_[next_++]));
    }
    line_.settings.push_back(std::move(value));
  }

  const std::vector<std::string>& words_;
  const KeyTable& keys_;
  Problems& problems_;
  std::size_t next_ = 0;
  CommandLine line_;
};

}  // namespace

bool has_job_extension(const std::string& word) {
  return is_one_of(lower(Path(word).extension().string()), ".yaml .yml .json");
}

CommandLine parse_command_line(const std::vector<std::string>& arguments, const KeyTable& keys, Problems& problems) {
  hide_secrets_in(join(arguments, " "));
  return Parser(arguments, keys, problems).parse();
}

}  // namespace shardfit::config
