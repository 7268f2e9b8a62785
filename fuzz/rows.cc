// The input is a data file, after five bytes that choose how it is read: see choose(). Its rows are taken all the way
// to ids and labels.
#include <algorithm>
#include <array>

#include "dataset/row_scan.h"
#include "dataset/workers.h"
#include "fuzz.h"
#include "templates/chat_template.h"

namespace shardfit {
namespace {

constexpr std::size_t kChoices = 5;

// Spells everything in bytes.
Tokenizer byte_tokenizer() {
  std::string vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    constexpr std::string_view kDigits = "0123456789ABCDEF";
    vocabulary += std::string(byte == 0 ? "" : ",") + "\"<0x" + kDigits[byte / 16] + kDigits[byte % 16] +
                  ">\":" + std::to_string(byte);
  }
  const fuzz::Folder folder;
  folder.write("tokenizer.json",
               R"({"model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {)" + vocabulary + "}}}");
  folder.write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "</s>"})");
  return Tokenizer(folder.path(), {}, {"<|im_start|>", "<|im_end|>", "<|eot_id|>", "[gMASK]", "<sop>", "<|user|>"});
}

struct Reading {
  const char* file_name = nullptr;
  DataSettings settings;
  DataSource source{.label = "the data set"};
  RowUse use = RowUse::kConversation;
};

// Each byte counts from "0", so that the seeds can be read.
Reading choose(std::string_view choices) {
  const auto pick = [&choices](std::size_t at, const auto& options) -> const auto& {
    return options[static_cast<unsigned char>(choices[at] - '0') % options.size()];
  };
  static constexpr std::array kFiles = {"rows.json", "rows.jsonl", "rows.csv", "rows.tsv", "rows.txt"};
  static constexpr std::array kFormats = {Formatting::kDetected, Formatting::kDetected, Formatting::kAlpaca,
                                          Formatting::kShareGpt, Formatting::kOpenAi};
  static constexpr std::array kTasks = {Task::kChat, Task::kPretrain, Task::kEmbedding, Task::kEmbedding};
  static constexpr std::array kOverlong = {Overlong::kDrop, Overlong::kKeepStart, Overlong::kKeepEnd};
  const auto is = [&choices](std::size_t at, std::size_t options, std::size_t option) {
    return static_cast<unsigned char>(choices[at] - '0') % options == option;
  };

  Reading reading{.file_name = pick(0, kFiles)};
  DataSettings& settings = reading.settings;
  DataSource& source = reading.source;
  settings.task = pick(2, kTasks);
  const bool swift = is(1, kFormats.size(), 0) || settings.task == Task::kEmbedding;
  settings.rules = source.rules = swift ? DataRules::kSwift : DataRules::kLlamaFactory;
  settings.template_name = pick(3, known_templates(settings.rules)).name;
  if (swift) settings.overlong = pick(4, kOverlong);
  settings.mask_history = is(4, 2, 1);
  settings.cutoff_len = is(4, 5, 0) ? 2048 : 200;
  source.formatting = swift ? Formatting::kDetected : pick(1, kFormats);
  if (source.formatting == Formatting::kShareGpt || source.formatting == Formatting::kOpenAi) {
    source.columns.prompt = source.columns.query = source.columns.response = source.columns.history = "";
  } else {
    source.columns.messages = "";
  }
  if (source.formatting == Formatting::kOpenAi) {
    source.columns.messages = "messages";
    source.tags = {
        .role = "role", .content = "content", .user = "user", .assistant = "assistant", .observation = "tool"};
  }
  reading.use = is(2, kTasks.size(), 3) ? RowUse::kLoneText : row_use(settings);
  return reading;
}

void read(std::string_view input) {
  if (input.size() < kChoices) return;
  static const Tokenizer tokenizer = byte_tokenizer();
  Reading reading = choose(input);
  const fuzz::Folder folder;
  reading.source.data.files = {folder.write(reading.file_name, input.substr(kChoices))};

  const int64_t cutoff = reading.settings.cutoff_len;
  const RowEncoder encoder(reading.settings, tokenizer, {.vocabulary = tokenizer.size()}, cutoff);
  const Encoding encoding{encoder, tokenizer, tokenizer.size(), cutoff};
  const EmbeddingSettings embedding;
  const auto check = [cutoff](const Path& /*file*/, int64_t line, const ConvertedRow& row) {
    SHARDFIT_ASSERT(line >= 1);
    for (const EncodedRow& piece : row.pieces) {
      SHARDFIT_ASSERT(!piece.ids.empty() && std::ssize(piece.ids) <= cutoff);
      SHARDFIT_ASSERT(piece.labels.empty() || piece.labels.size() == piece.ids.size());
      SHARDFIT_ASSERT(std::ranges::min(piece.ids) >= 0);
    }
    return true;
  };
  Workers workers(1);
  Remarks remarks;
  scan_rows(reading.source, {{reading.use, reading.settings, embedding}, &encoding, nullptr, check}, workers, remarks);
}

}  // namespace
}  // namespace shardfit

int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  return shardfit::fuzz::accept_or_refuse([&] { shardfit::read(shardfit::fuzz::as_text(data, size)); });
}
