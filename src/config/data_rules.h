// Where the two trainers differ in turning a file into tokens. Code outside config/ reads the fields, and never asks
// whose they are.
#pragma once

#include <array>
#include <string_view>

namespace shardfit {

// The same name of a template may stand for other tokens in each table.
enum class TemplateNames { kLlamaFactory, kSwift };

struct DataRules {
  std::string_view name;  // Stands for all the rest, in a saved chat template and in the token cache's key.

  // For messages.
  const char* cutoff_key = "";
  const char* split_key = "";
  const char* special_tokens_key = "";
  const char* how_to_name_fields = "";

  // Finding and drawing rows.
  bool paths_come_first = false;      // A data set's name is looked for on the disk before the registry.
  bool repeats_sets = false;          // One that is named twice is read twice.
  bool draws_malformed_rows = false;  // They are left out only after sampling and splitting.
  bool splits_each_set = false;       // Each is sampled and split before they are mixed, and not the mix after.

  // Reading a row.
  bool empty_system_counts = false;  // An empty system message switches the default one off.
  bool may_end_with_user = false;
  bool drops_equal_pairs = false;  // Whose two answers are the same.
  bool texts_are_answers = false;  // A plain text, or a line of a .txt file, is a conversation of one answer.
  bool adds_image_tags = false;    // Before the first message, also where only some of the images lack one.

  // Encoding it.
  TemplateNames templates = TemplateNames::kLlamaFactory;
  bool drops_unwanted_thoughts = false;  // Without enable_thinking, a row's own thoughts are left out.
  bool learns_added_thoughts = false;    // The empty thought that a model's own template puts before an answer.
  bool keeps_space_after_stops = false;  // A named template's stop tokens do not swallow the white space after them.
  bool scores_before_padding = false;    // A reward model scores the last token that is not the pad token.
  bool mismatches_within_steps = false;  // Rated samples are shuffled, and mismatch_block is the size of a step.
  bool limits_image_tokens = false;      // An image's size follows the job's limits, and not the processor's.

  // Packing.
  bool packs_into_emptiest = false;  // Otherwise one pack is filled after another.
  bool has_leaky_packing = false;    // Without neat_packing, that trainer lets a row see the others of its pack.

  static const DataRules kLlamaFactory;
  static const DataRules kSwift;

  bool operator==(const DataRules& other) const { return name == other.name; }
};

inline constexpr DataRules DataRules::kLlamaFactory{
    .name = "llama-factory",
    .cutoff_key = "cutoff_len",
    .split_key = "val_size",
    .special_tokens_key = "add_special_tokens",
    .how_to_name_fields = R"(name the fields with "columns" in a dataset_info.json)",
    .draws_malformed_rows = true,
    .templates = TemplateNames::kLlamaFactory,
    .drops_unwanted_thoughts = true,
    .learns_added_thoughts = true,
    .keeps_space_after_stops = true,
    .has_leaky_packing = true};

inline constexpr DataRules DataRules::kSwift{
    .name = "ms-swift",
    .cutoff_key = "max_length",
    .split_key = "split_dataset_ratio",
    .special_tokens_key = "--new_special_tokens",
    .how_to_name_fields = R"(name the fields, as in --columns '{"mine": "query"}')",
    .paths_come_first = true,
    .repeats_sets = true,
    .splits_each_set = true,
    .empty_system_counts = true,
    .may_end_with_user = true,
    .drops_equal_pairs = true,
    .texts_are_answers = true,
    .adds_image_tags = true,
    .templates = TemplateNames::kSwift,
    .scores_before_padding = true,
    .mismatches_within_steps = true,
    .limits_image_tokens = true,
    .packs_into_emptiest = true};

inline constexpr std::array kAllDataRules = {DataRules::kLlamaFactory, DataRules::kSwift};

}  // namespace shardfit
