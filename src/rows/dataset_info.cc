#include "rows/dataset_info.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "rows/json_value.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHowToSave =
    "Save the rows as JSON Lines: python -c \"import datasets; "
    "datasets.load_dataset('ID', split='train').to_json('rows.jsonl')\".";

// Keys that would change what is learned, and what to do in their place.
struct Unsupported {
  std::vector<std::string> keys;
  std::string remedy;
};

// A key of "columns" or "tags".
struct Name {
  const char* key;
  std::string* value;
  bool required = false;
};

[[noreturn]] void refuse_source(const DataSource& source, std::string_view problem) {
  throw UserError(fmt::format("{}: {}", source.label, problem));
}

// Refuses the unsupported keys of `block`, and warns of those that mean nothing.
void check_keys(const DataSource& source, const Json& block, std::vector<std::string> known,
                const std::vector<Unsupported>& unsupported, std::vector<std::string>& warnings) {
  for (const Unsupported& group : unsupported) {
    for (const std::string& key : group.keys) {
      const Json& value = member(block, key);
      if (!value.is_null() && value != false) {
        refuse_source(source, fmt::format("\"{}\" is not supported. {}", key, group.remedy));
      }
      known.push_back(key);
    }
  }
  for (auto item = block.begin(); item != block.end(); ++item) {
    if (std::ranges::find(known, item.key()) != known.end()) continue;
    warnings.push_back(fmt::format("{}: the key {} is unknown and has no effect.{}", source.label,
                                   in_quotes(item.key()), did_you_mean(item.key(), known)));
  }
}

std::string text_of(const DataSource& source, const Json& block, const char* key) {
  const Json& value = member(block, key);
  if (value.is_null()) return "";
  if (!value.is_string()) refuse_source(source, fmt::format("\"{}\" must be text. Write one name, in quotes.", key));
  return value.get<std::string>();
}

// Once the block is present, every name that it leaves out is unset, defaults included.
void read_names(const DataSource& source, const Json& entry, const char* title, const std::vector<Name>& names,
                const std::vector<Unsupported>& unsupported, std::vector<std::string>& warnings) {
  const Json& block = member(entry, title);
  if (block.is_null()) return;
  if (!block.is_object()) refuse_source(source, fmt::format("\"{}\" must be an object. Write it as {{...}}.", title));
  std::vector<std::string> known;
  known.reserve(names.size());
  for (const Name& name : names) known.emplace_back(name.key);
  check_keys(source, block, known, unsupported, warnings);
  for (const Name& name : names) {
    const std::string usual = std::exchange(*name.value, text_of(source, block, name.key));
    if (name.required && name.value->empty()) {
      refuse_source(source, fmt::format("\"{0}\" lacks \"{1}\"; once \"{0}\" is present, that has no default. Add it, "
                                        "as in \"{1}\": \"{2}\", or check \"formatting\".",
                                        title, name.key, usual));
    }
  }
}

// LLaMA-Factory drops these parts of a row unless "columns" names them. Here it takes a null to do so.
void restore_optional_columns(DataSource& source, const Json& given) {
  Columns& columns = source.columns;
  const Columns usual;
  const auto restore = [&](const char* key, std::string Columns::*column) {
    if (!given.contains(key) || is_blank(member(given, key))) source.unchecked_columns.insert(key);
    const bool is_taken = std::find(given.begin(), given.end(), Json(usual.*column)) != given.end();
    if (!given.contains(key) && !is_taken) columns.*column = usual.*column;
  };
  if (columns.prompt == usual.prompt) restore("query", &Columns::query);
  if (given.contains("query") && columns.query.empty()) source.unchecked_columns.insert("query");
  restore("history", &Columns::history);
  restore("system", &Columns::system);
  restore("tools", &Columns::tools);
}

void check_verdicts(const DataSource& source, const Json& entry, RowForm wanted) {
  const auto is_on = [](const Json& value) { return !value.is_null() && value != false; };
  const Json& columns = member(entry, "columns");
  const bool has_pairs =
      is_on(member(entry, "ranking")) || is_on(member(columns, "chosen")) || is_on(member(columns, "rejected"));
  if (has_pairs && wanted != RowForm::kPair) {
    refuse_source(source,
                  R"(its rows are preference pairs ("ranking", "chosen"). Train on them with `stage: dpo` or `rm`.)");
  }
  if (is_on(member(columns, "kto_tag")) && wanted != RowForm::kRated) {
    refuse_source(source, R"(its rows are rated answers ("kto_tag"). Train on them with `stage: kto`.)");
  }
}

void read_layout(DataSource& source, const Json& entry, const TaskTraits& task, std::vector<std::string>& warnings) {
  check_verdicts(source, entry, task.rows);
  const std::string formatting = lower(trim(text_of(source, entry, "formatting")));
  const bool alpaca = formatting.empty() || formatting == "alpaca";
  if (!alpaca && formatting != "sharegpt" && formatting != "openai") {
    refuse_source(source, fmt::format(R"(the formatting {} is unknown. Use "alpaca", "sharegpt" or "openai".)",
                                      in_quotes(formatting)));
  }
  source.formatting = alpaca                   ? Formatting::kAlpaca
                      : formatting == "openai" ? Formatting::kOpenAi
                                               : Formatting::kShareGpt;
  if (task.rows == RowForm::kRelatedTexts ||
      (task.rows == RowForm::kText && alpaca && member(entry, "columns").is_null())) {
    source.formatting = Formatting::kDetected;
    return;
  }

  Columns& columns = source.columns;
  Verdicts& verdicts = source.verdicts;
  read_names(source, entry, "columns",
             {{"prompt", &columns.prompt},
              {"query", &columns.query},
              {"response", &columns.response, alpaca && task.has_answers && task.rows != RowForm::kPair},
              {"history", &columns.history},
              {"messages", &columns.messages, !alpaca},
              {"system", &columns.system},
              {"tools", &columns.tools},
              {"chosen", &verdicts.chosen},
              {"rejected", &verdicts.rejected},
              {"kto_tag", &verdicts.rating}},
             {{{"images", "videos", "audios"}, "Only text is trained on: remove the column, or use other data."}},
             warnings);
  if (task.rows == RowForm::kPair) {
    if (columns.response.empty()) columns.response = Columns().response;
    source.unchecked_columns.insert("response");
  }
  restore_optional_columns(source, member(entry, "columns"));
  if (alpaca) {
    columns.messages.clear();
    if (task.rows == RowForm::kText) columns.response = columns.history = columns.system = columns.tools = "";
    if (columns.prompt.empty() && columns.query.empty()) {
      refuse_source(source, R"("columns" lacks "prompt"; once "columns" is present, that has no default. )"
                            R"(Add it, as in "prompt": "instruction".)");
    }
    return;
  }
  columns.prompt = columns.query = columns.response = columns.history = "";
  Tags& tags = source.tags;
  read_names(source, entry, "tags",
             {{"role_tag", &tags.role, true},
              {"content_tag", &tags.content, true},
              {"user_tag", &tags.user, true},
              {"assistant_tag", &tags.assistant, true},
              {"observation_tag", &tags.observation},
              {"function_tag", &tags.function},
              {"system_tag", &tags.system}},
             {}, warnings);
  if (source.formatting == Formatting::kOpenAi && tags.function.empty()) tags.function = Tags().function;
}

bool holds_rows(const Path& file) {
  const std::string name = lower(file.filename().string());
  return !name.starts_with('.') && !name.starts_with("readme") && !name.starts_with("license") &&
         !name.starts_with("dataset_info");
}

// A file, or a folder's files by name.
std::vector<Path> list_files(const DataSource& source, const Path& path) {
  std::error_code error;
  std::vector<Path> files;
  if (fs::is_directory(path, error)) {
    for (fs::directory_iterator item(path, error), end; !error && item != end; item.increment(error)) {
      if (holds_rows(item->path())) files.push_back(item->path());
    }
  } else {
    files.push_back(path);
  }
  if (error)
    refuse_source(source, fmt::format("{} cannot be read: {}. Check the path.", path.string(), error.message()));
  if (files.empty()) refuse_source(source, fmt::format("the folder {} has no files. Check the path.", path.string()));
  std::ranges::sort(files);
  return files;
}

int64_t checked_samples(const DataSource& source, std::optional<int64_t> count, const char* name) {
  if (!count || *count < 1 || *count > kMostDrawnRows) {
    refuse_source(source, fmt::format("{} must be a whole number from 1 to {}.", name, with_commas(kMostDrawnRows)));
  }
  return *count;
}

DataSource read_entry(const Json& entry, std::string label, const DataSettings& settings,
                      std::vector<std::string>& warnings) {
  DataSource source{.label = std::move(label), .rules = settings.rules};
  check_keys(source, entry.is_object() ? entry : Json::object(),
             {"file_name", "formatting", "columns", "tags", "num_samples", "split", "subset", "folder", "file_sha1",
              "ranking"},
             {{{"hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"},
               fmt::format("{} Then put \"file_name\": \"rows.jsonl\" in its place.", kHowToSave)}},
             warnings);
  if (const std::string split = text_of(source, entry, "split"); !split.empty() && split != "train") {
    refuse_source(source, "a local file has no \"split\" but \"train\". Remove the key.");
  }
  if (const Json& samples = member(entry, "num_samples"); !samples.is_null()) {
    const double count = samples.is_boolean() ? 0 : number_of(samples).value_or(0);
    const bool is_whole = std::floor(count) == count && std::abs(count) <= kMostDrawnRows;
    source.samples = checked_samples(source, is_whole ? static_cast<int64_t>(count) : 0, "\"num_samples\"");
  }
  const std::string file_name = text_of(source, entry, "file_name");
  if (file_name.empty()) refuse_source(source, R"(it names no file. Write it as {"file_name": "rows.json"}.)");
  read_layout(source, entry, settings.traits(), warnings);
  source.files = list_files(source, settings.dir / file_name);
  return source;
}

[[noreturn]] void refuse_name(const std::string& name, const Path& registry, const Json& info, const DataRules& rules) {
  if (name.find("::") != std::string::npos ||
      (std::ranges::count(name, '/') == 1 && !Path(name).has_extension() && !is_there(Path(name).parent_path()))) {
    throw UserError(fmt::format("{}: there is no such file, and data sets are not downloaded. {} Then give that path.",
                                in_quotes(name), kHowToSave));
  }
  if (rules.paths_come_first || Path(name).has_extension()) {
    throw UserError(fmt::format("{}: there is no such file or folder. Check the path.", in_quotes(name, 400)));
  }
  if (info.is_null()) {
    throw UserError(fmt::format(
        "{}: there is no such file. Set `dataset_dir` to the folder that has it, give `dataset` as the path "
        "of a file, or write one such as {{{}: {{\"file_name\": \"rows.json\"}}}}.",
        registry.string(), in_quotes(name)));
  }
  std::vector<std::string> names;
  for (auto item = info.begin(); item != info.end(); ++item) names.push_back(item.key());
  throw UserError(fmt::format("{}: there is no data set {}. Add an entry for it, or correct `dataset`.{}",
                              registry.string(), in_quotes(name), did_you_mean(name, names)));
}

DataSource find_source(const std::string& written, const DataSettings& settings, std::vector<std::string>& warnings) {
  const Path registry = settings.dir / "dataset_info.json";
  const std::size_t hash = is_there(written) ? std::string::npos : written.rfind('#');
  const std::string name = written.substr(0, hash);
  const bool path_first = settings.rules.paths_come_first && is_there(name);
  const Json info = path_first || !is_there(registry) ? Json() : read_json_object(registry);

  DataSource source{.label = written, .formatting = Formatting::kDetected, .rules = settings.rules};
  const bool listed_whole = info.contains(written);
  if (listed_whole || info.contains(name)) {
    const std::string& key = listed_whole ? written : name;
    source = read_entry(member(info, key), fmt::format("{}: data set {}", registry.string(), in_quotes(key)), settings,
                        warnings);
  } else if (!name.empty() && (is_there(name) || is_there(settings.dir / name))) {
    source.files = list_files(source, is_there(name) ? Path(name) : settings.dir / name);
  } else {
    refuse_name(name, registry, info, settings.rules);
  }
  if (hash != std::string::npos && !listed_whole) {
    source.samples = checked_samples(source, parse_integer(written.substr(hash + 1)), "what follows #");
  }
  return source;
}

}  // namespace

std::vector<DataSource> find_sources(const std::vector<std::string>& names, const DataSettings& settings,
                                     std::vector<std::string>& warnings) {
  std::vector<DataSource> sources;
  std::set<std::string> seen;
  for (const std::string& name : names) {
    if (seen.insert(name).second || settings.rules.repeats_sets) {
      sources.push_back(find_source(name, settings, warnings));
    } else {
      warnings.push_back(fmt::format("`dataset` repeats {}, which is read once.", in_quotes(name)));
    }
  }
  return sources;
}

}  // namespace shardfit
