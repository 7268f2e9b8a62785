// The loss of an embedding model.
#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "config/dialects.h"

namespace shardfit::config {
namespace {

constexpr std::string_view kInfoNceKeys =
    "infonce_temperature infonce_use_batch infonce_whole_step infonce_hard_negatives infonce_mask_fake_negative "
    "infonce_fake_neg_margin infonce_include_qq infonce_include_dd";

std::string in_capitals(std::string text) {
  for (char& letter : text) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return text;
}

// A key wins over model_kwargs, and that over the environment. Returns whether model_kwargs has any of them.
bool adopt_variables(Settings& settings, const Value& keywords) {
  bool has_keyword = false;
  for (const std::string& key : split_list(kInfoNceKeys, ' ')) {
    if (settings.given(key) != nullptr || settings.broken(key)) continue;
    const std::string variable = in_capitals(key);
    const Value* keyword = keywords.find(key) != nullptr ? keywords.find(key) : keywords.find(variable);
    if (keyword != nullptr) {
      settings.adopt(key, *keyword);
      has_keyword = true;
    } else if (const std::optional<std::string> text = environment(variable.c_str())) {
      settings.adopt(key, scalar(variable, kEnvironment, *text));
    }
  }
  return has_keyword;
}

void read_infonce(Settings& settings, EmbeddingSettings& embedding) {
  embedding.temperature = settings.number("infonce_temperature");
  embedding.use_batch = settings.flag("infonce_use_batch");
  if (settings.given("infonce_hard_negatives") != nullptr) {
    embedding.hard_negatives = settings.integer("infonce_hard_negatives");
  }
  if (!embedding.use_batch) {
    const std::string alone = stated(settings.cite("infonce_use_batch"));
    if (settings.flag("infonce_whole_step")) {
      settings.refuse("infonce_whole_step",
                      fmt::format("this widens the batch's negatives, but {}. Remove one.", alone));
    }
    if (embedding.hard_negatives == 0) {
      settings.refuse("infonce_hard_negatives",
                      fmt::format("0 leaves no negative at all, because {}. Raise it.", alone));
    }
    settings.set_aside("infonce_mask_fake_negative infonce_include_qq infonce_include_dd");
  }
  embedding.whole_step = settings.flag("infonce_whole_step");
  embedding.mask_fake_negatives = settings.flag("infonce_mask_fake_negative");
  if (!embedding.mask_fake_negatives) settings.set_aside("infonce_fake_neg_margin");
  embedding.fake_negative_margin = settings.number("infonce_fake_neg_margin");
  embedding.include_qq = settings.flag("infonce_include_qq");
  embedding.include_dd = settings.flag("infonce_include_dd");
}

std::map<int64_t, double> read_prefixes(Settings& settings) {
  constexpr std::string_view kExpected = R"(a map from lengths to weights, such as {"64": 1, "256": 0.5})";
  const Value given = settings.map("mrl_dims", kExpected);
  std::map<int64_t, double> weights;
  for (const Value& item : given.items) {
    const int64_t length = parse_integer(item.name).value_or(0);
    if (length < 1 || !kNotNegative.holds(item) || !weights.emplace(length, item.number().value_or(0)).second) {
      settings.refuse("mrl_dims",
                      fmt::format("expected {}, but found {}: {}.", kExpected, in_quotes(item.name), item.shown()));
    }
  }
  if (!weights.empty() && std::ranges::all_of(weights, [](const auto& pair) { return pair.second == 0; })) {
    settings.refuse("mrl_dims", "all weights are 0, which leaves no loss. Raise one.");
  }
  return weights;
}

}  // namespace

EmbeddingSettings read_embedding(Settings& settings, Task task, const Value& keywords, bool& reads_keyword) {
  const bool is_embedding = task == Task::kEmbedding;
  if (is_embedding) settings.set_default("loss_type", "infonce");
  const std::string loss = settings.text("loss_type");
  if (!loss.empty() && is_embedding == (loss == "cross_entropy") && !settings.broken("task_type")) {
    settings.refuse("loss_type", fmt::format("{} is for --task_type {}. Set that, or remove this key.", loss,
                                             is_embedding ? "causal_lm" : "embedding"));
  }

  EmbeddingSettings embedding;
  if (is_embedding) {
    embedding.mrl_dims = read_prefixes(settings);
  } else {
    settings.set_aside("mrl_dims prompt_name");
  }
  if (is_embedding && loss == "infonce") {
    reads_keyword |= adopt_variables(settings, keywords);
    read_infonce(settings, embedding);
    return embedding;
  }
  settings.set_aside(kInfoNceKeys);
  if (loss == "cosine_similarity") embedding.loss = EmbeddingLoss::kCosineSimilarity;
  if (loss == "contrastive") embedding.loss = EmbeddingLoss::kContrastive;
  if (loss == "online_contrastive") embedding.loss = EmbeddingLoss::kOnlineContrastive;
  return embedding;
}

}  // namespace shardfit::config
