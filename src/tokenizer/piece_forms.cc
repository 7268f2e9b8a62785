// SentencePiece models, which its own library encodes.
#include <fmt/core.h>
#include <sentencepiece_processor.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/forms.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

using namespace std::string_view_literals;
using sentencepiece::SentencePieceProcessor;

constexpr const char* kSpace = "\u2581";
constexpr std::size_t kLongestBlank = 80;    // Spaces in one token of ChatGLM-6B.
constexpr int32_t kOldImageTokens = 20'000;  // In its first release, whose settings do not state the number.

// A protobuf field that is appended to a model overrides the one in it. This is normalizer_spec, with no character map,
// add_dummy_prefix off and remove_extra_whitespaces off.
constexpr std::string_view kNoNormalizing = "\x1A\x06\x12\x00\x18\x00\x20\x00"sv;

std::unique_ptr<const SentencePieceProcessor> load(const Path& path, std::string_view content) {
  auto processor = std::make_unique<SentencePieceProcessor>();
  bool valid = processor->LoadFromSerializedProto(content).ok() && processor->GetPieceSize() < kTokenIdLimit;
  for (int id = 0; valid && id < processor->GetPieceSize(); ++id) {
    valid = unicode::find_invalid(processor->IdToPiece(id)) == std::string_view::npos;
  }
  if (!valid) {
    throw UserError(fmt::format(
        "{}: this is not a SentencePiece model, or it is damaged. Restore the model's own file.", path.string()));
  }
  return processor;
}

class Pieces final : public WordModel {
 public:
  // The ids are those of `images` tokens, then of the pieces, then of `appended`. `prepare` may be empty.
  Pieces(std::unique_ptr<const SentencePieceProcessor> processor, int32_t images,
         const std::vector<std::string>& appended, TextChange prepare)
      : processor_(std::move(processor)),
        images_(images),
        prepare_(std::move(prepare)),
        vocabulary_(list_tokens(appended)) {}

  void encode(std::string_view word, std::vector<int32_t>& ids) const override {
    std::string storage;
    std::vector<int> pieces;
    if (const auto status = processor_->Encode(prepare_ ? prepare_(word, storage) : word, &pieces); !status.ok()) {
      throw UserError(
          fmt::format("SentencePiece cannot encode the text that starts {}: {}. Change or remove this text.",
                      in_quotes(word, 40), status.ToString()));
    }
    for (const int piece : pieces) ids.push_back(images_ + piece);
  }

  const Vocabulary& vocabulary() const override { return vocabulary_; }

 private:
  Vocabulary list_tokens(const std::vector<std::string>& appended) const {
    StringList tokens;
    for (int32_t id = 0; id < images_; ++id) tokens.push_back(fmt::format("<image_{}>", id));
    for (int id = 0; id < processor_->GetPieceSize(); ++id) tokens.push_back(processor_->IdToPiece(id));
    for (const std::string& token : appended) tokens.push_back(token);
    std::vector<int32_t> ids(tokens.size());
    std::iota(ids.begin(), ids.end(), 0);
    return {std::move(tokens), std::move(ids)};
  }

  std::unique_ptr<const SentencePieceProcessor> processor_;
  int32_t images_;
  TextChange prepare_;
  Vocabulary vocabulary_;
};

// `prefixed`: whether encoding puts a space before the text.
Pipeline pipeline_of(std::unique_ptr<const WordModel> model, bool prefixed) {
  Pipeline pipeline{.model = std::move(model),
                    .decoder = {changing_each(replacing(kSpace, " ")), decode_byte_fallback, fuse}};
  if (prefixed) pipeline.decoder.push_back(stripping(" ", 1, 0));
  pipeline.next_id = pipeline.model->vocabulary().id_end();
  return pipeline;
}

int32_t needed_id(const Pipeline& pipeline, const Path& path, std::string_view token) {
  if (const std::optional<int32_t> id = pipeline.id_of(token)) return *id;
  throw UserError(fmt::format("{}: there is no token {}, which ChatGLM needs. Restore the model's own file.",
                              path.string(), token));
}

std::string blank_token(std::size_t spaces) { return fmt::format("<|blank_{}|>", spaces); }

// ChatGLM-6B's normalizer would make one space of any white space, so that is written as tokens first.
std::string_view spell_white_space(std::string_view text, std::string& storage) {
  storage.clear();
  while (!text.empty()) {
    const std::size_t spaces = text.substr(0, kLongestBlank).find_first_not_of(' ');
    const std::size_t run = std::min({spaces, kLongestBlank, text.size()});
    if (run > 1) {
      storage += blank_token(run);
    } else if (text[0] == '\n' || text[0] == '\t') {
      storage += text[0] == '\n' ? "<n>" : "<|tab|>";
    } else {
      storage += text[0];
    }
    text.remove_prefix(std::max<std::size_t>(run, 1));
  }
  return storage;
}

std::string_view restore_white_space(std::string_view text, std::string& storage) {
  storage = replace_all(replace_all(text, "<n>", "\n"), "<|tab|>", "\t");
  for (std::size_t run = 2; run <= kLongestBlank; ++run) {
    storage = replace_all(storage, blank_token(run), std::string(run, ' '));
  }
  return storage;
}

// ChatGLM2 and 3 have the same class and model type, and differ only in their code. Neither sign is always there.
bool is_chatglm2(const Path& folder) {
  const auto lower_text = [&folder](const char* name) {
    return is_there(folder / name) ? lower(read_file(folder / name, mib(16))) : "";
  };
  const std::string code = lower_text("tokenization_chatglm.py");
  if (!code.empty()) return code.find("<|user|>") == std::string::npos;
  const std::string settings = lower_text("tokenizer_config.json") + lower_text("config.json");
  return settings.find("chatglm2") != std::string::npos && settings.find("<|user|>") == std::string::npos;
}

}  // namespace

Pipeline read_ice_text(const Path& path, std::string_view content, const TokenizerSettings& settings) {
  if (!settings.lossy_option.empty()) {
    throw UserError(fmt::format("{}: {} is not supported. Set it to false, as the model's own file does.",
                                (path.parent_path() / "tokenizer_config.json").string(), settings.lossy_option));
  }
  Pipeline pipeline =
      pipeline_of(std::make_unique<Pieces>(load(path, content), settings.image_tokens.value_or(kOldImageTokens),
                                           std::vector<std::string>{}, spell_white_space),
                  /*prefixed=*/true);
  pipeline.keeps_stated_ids = true;
  pipeline.decoder.push_back(changing_each(restore_white_space));
  pipeline.framing.trailing = {needed_id(pipeline, path, "[gMASK]"), needed_id(pipeline, path, "<sop>")};
  pipeline.roles = {{"bos_token", "<sop>"},
                    {"eos_token", "<eop>"},
                    {"unk_token", "<unk>"},
                    {"pad_token", "<pad>"},
                    {"mask_token", "[MASK]"}};
  return pipeline;
}

Pipeline read_chatglm_pieces(const Path& path, std::string_view content) {
  std::vector<std::string> speakers = {"<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"};
  if (is_chatglm2(path.parent_path())) speakers.clear();
  // These five have ids, but are not sought in text: "sop" would be found in "philosophy".
  std::vector<std::string> appended = {"[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"};
  appended.insert(appended.end(), speakers.begin(), speakers.end());
  Pipeline pipeline =
      pipeline_of(std::make_unique<Pieces>(load(path, content), 0, appended, nullptr), /*prefixed=*/true);
  pipeline.keeps_stated_ids = true;
  for (std::string& speaker : speakers) pipeline.add({.content = std::move(speaker), .special = true});
  pipeline.framing.leading = {needed_id(pipeline, path, "[gMASK]"), needed_id(pipeline, path, "sop")};
  pipeline.roles = {{"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"pad_token", "<unk>"}};
  return pipeline;
}

Pipeline read_plain_pieces(const Path& path, std::string content, const TokenizerSettings& settings) {
  // transformers converts these two classes to `tokenizers`, with rules for spaces in place of the file's own.
  const bool llama = settings.kind == TokenizerClass::kLlama;
  const bool converted = llama || settings.kind == TokenizerClass::kGemma;
  if (converted) content += kNoNormalizing;
  auto owned = load(path, content);
  const SentencePieceProcessor& processor = *owned;
  const bool prefixed = converted ? llama && settings.add_prefix_space.value_or(true)
                                  : join(processor.EncodeAsPieces("a"), "").starts_with(kSpace);

  Pipeline pipeline =
      pipeline_of(std::make_unique<Pieces>(std::move(owned), 0, std::vector<std::string>{}, nullptr), prefixed);
  pipeline.keeps_stated_ids = !converted;
  for (const auto& [role, id] : {std::pair{"bos_token", processor.bos_id()},
                                 {"eos_token", processor.eos_id()},
                                 {"unk_token", processor.unk_id()},
                                 {"pad_token", processor.pad_id()}}) {
    if (id >= 0 && !converted) pipeline.roles[role] = processor.IdToPiece(id);
  }
  if (!converted) return pipeline;

  for (int id = 0; id < processor.GetPieceSize(); ++id) {
    if (processor.IsControl(id)) pipeline.add({.content = processor.IdToPiece(id), .special = true});
  }
  if (llama) {
    using Prefix = SplitStep::Prefix;
    const Prefix where = settings.legacy ? Prefix::kAlways : Prefix::kFirstPiece;
    pipeline.steps.push_back({.space = kSpace, .prefix = prefixed ? where : Prefix::kNever});
  } else {
    pipeline.normalizer.push_back(replacing(" ", kSpace));
  }
  return pipeline;
}

}  // namespace shardfit
