// A job on a tokenizer of bytes, with its own folder and token cache.
#pragma once

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "dataset/dataset.h"
#include "support/files.h"

namespace shardfit::data_test {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr int32_t kImStart = 256;
constexpr int32_t kImEnd = 257;
constexpr int32_t kEndOfText = 258;
constexpr int32_t kVocabulary = 259;

// One token for each byte, with the byte as its id, and three special ones.
inline Tokenizer byte_tokenizer(const test::TempDir& dir, const std::string& chat_template = "") {
  Json file = Json::parse(R"({"model": {"type": "BPE", "merges": []}, "decoder": {"type": "ByteLevel"},
                              "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}})");
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    const int code = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
    const std::string letter =
        code < 128 ? std::string(1, code) : std::string{char(0xC0 | code >> 6), char(0x80 | (code & 63))};
    file["model"]["vocab"][letter] = byte;
  }
  int32_t id = kImStart;
  for (const char* token : {"<|im_start|>", "<|im_end|>", "<|endoftext|>"}) {
    file["added_tokens"].push_back({{"id", id++}, {"content", token}, {"special", true}, {"normalized", false}});
  }
  dir.write("tokenizer.json", file.dump());
  dir.write("tokenizer_config.json", Json{{"eos_token", "<|endoftext|>"}, {"chat_template", chat_template}}.dump());
  return Tokenizer(dir.path());
}

inline std::string numbered_rows(int first, int count) {
  std::string text;
  for (int i = first; i < first + count; ++i)
    text += R"({"instruction": "q", "output": ")" + std::to_string(i) + "\"}\n";
  return text;
}

class Data : public testing::Test {
 protected:
  void SetUp() override {
    setenv("SHARDFIT_CACHE", (dir.path() / "cache").c_str(), 1);
    settings.max_dropped_rows = 1;  // In a file of three rows, one that is bad would be too many.
  }

  Dataset reload(int threads = 3) const { return load_dataset(settings, embedding, tokenizer, model, threads); }
  Dataset load_path(const std::string& rows, const std::string& name = "rows.jsonl") {
    settings.datasets = {dir.write(name, rows)};
    return reload();
  }
  void use_swift() {
    settings.rules = DataRules::kSwift;
    settings.overlong = Overlong::kDrop;
  }
  void describe(const std::string& extra) {
    dir.write("dataset_info.json", R"({"set": {"file_name": "rows.json")" + (extra.empty() ? "" : "," + extra) + "}}");
  }
  Dataset load(const std::string& rows, const std::string& extra = "") {
    describe(extra);
    dir.write("rows.json", rows);
    return reload();
  }
  std::string refusal(const std::string& rows, const std::string& extra = "") {
    return test::refusal([&] { load(rows, extra); });
  }

  // The row's text, with what is learned between « and ».
  std::string marked(const TokenRows& rows, int64_t row = 0) const {
    std::string text;
    bool learned = false;
    for (std::size_t t = 0; t < rows.ids(row).size(); ++t) {
      if (learned != (rows.labels(row)[t] != kNoLabel)) text += learned ? "»" : "«";
      learned = rows.labels(row)[t] != kNoLabel;
      text += tokenizer.decode((learned ? rows.labels(row) : rows.ids(row)).subspan(t, 1));
    }
    return text + (learned ? "»" : "");
  }
  std::vector<std::string> texts(const TokenRows& rows) const {
    std::vector<std::string> all(rows.count());
    for (int64_t row = 0; row < rows.count(); ++row) all[row] = tokenizer.decode(rows.ids(row));
    return all;
  }
  std::vector<int> numbers(const TokenRows& rows) const {
    std::vector<int> found;
    found.reserve(rows.count());
    for (int64_t row = 0; row < rows.count(); ++row) {
      found.push_back(std::stoi(tokenizer.decode(rows.ids(row).subspan(20))));
    }
    return found;
  }

  test::TempDir dir;
  Tokenizer tokenizer = byte_tokenizer(dir);
  DataSettings settings{.dir = dir.path(), .datasets = {"set"}, .template_name = "chatml"};
  EmbeddingSettings embedding;
  ModelFacts model{.vocabulary = kVocabulary, .max_positions = 4096};
};

}  // namespace shardfit::data_test
