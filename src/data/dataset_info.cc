#include "data/dataset_info.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "data/json_value.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

// Keys that would change what is learned, and what to do in their place.
struct Unsupported {
  std::vector<std::string> keys;
  const char* remedy;
};

// A key of "columns" or "tags".
struct Name {
  const char* key;
  std::string* value;
  bool required = false;
};

[[noreturn]] void refuse(const DataSource& source, std::string_view problem) {
  throw UserError(fmt::format("{}: {}", source.label, problem));
}

// Refuses the unsupported keys of `block`, and warns of those that mean nothing.
void check_keys(const DataSource& source, const Json& block, std::vector<std::string> known,
                const std::vector<Unsupported>& unsupported, std::vector<std::string>& warnings) {
  for (const Unsupported& group : unsupported) {
    for (const std::string& key : group.keys) {
      const Json& value = member(block, key);
      if (!value.is_null() && value != false) {
        refuse(source, fmt::format("\"{}\" is not supported. {}", key, group.remedy));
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
  if (!value.is_string()) refuse(source, fmt::format("\"{}\" must be text. Write one name, in quotes.", key));
  return value.get<std::string>();
}

// Once the block is present, every name that it leaves out is unset, defaults included.
void read_names(const DataSource& source, const Json& entry, const char* title, const std::vector<Name>& names,
                const std::vector<Unsupported>& unsupported, std::vector<std::string>& warnings) {
  const Json& block = member(entry, title);
  if (block.is_null()) return;
  if (!block.is_object()) refuse(source, fmt::format("\"{}\" must be an object. Write it as {{...}}.", title));
  std::vector<std::string> known;
  known.reserve(names.size());
  for (const Name& name : names) known.emplace_back(name.key);
  check_keys(source, block, known, unsupported, warnings);
  for (const Name& name : names) {
    const std::string usual = std::exchange(*name.value, text_of(source, block, name.key));
    if (name.required && name.value->empty()) {
      refuse(source, fmt::format("\"{0}\" lacks \"{1}\"; once \"{0}\" is present, none of its defaults apply. Add it, "
                                 "as in \"{1}\": \"{2}\", or check \"formatting\".",
                                 title, name.key, usual));
    }
  }
}

void read_layout(DataSource& source, const Json& entry, std::vector<std::string>& warnings) {
  const std::string formatting = text_of(source, entry, "formatting");
  if (formatting == "openai") {
    refuse(source, R"("formatting": "openai" is not supported. For plain messages, use "formatting": "sharegpt", )"
                   R"("columns": {"messages": "messages"}, "tags": {"role_tag": "role", "content_tag": "content", )"
                   R"("user_tag": "user", "assistant_tag": "assistant", "system_tag": "system"}.)");
  }
  const bool alpaca = formatting.empty() || formatting == "alpaca";
  if (!alpaca && formatting != "sharegpt") {
    refuse(source, fmt::format(R"(the formatting {} is unknown. Use "alpaca" or "sharegpt".)", in_quotes(formatting)));
  }
  source.formatting = alpaca ? Formatting::kAlpaca : Formatting::kShareGpt;

  Columns& columns = source.columns;
  read_names(source, entry, "columns",
             {{"prompt", &columns.prompt},
              {"query", &columns.query},
              {"response", &columns.response, alpaca},
              {"history", &columns.history},
              {"messages", &columns.messages, !alpaca},
              {"system", &columns.system},
              {"tools", &columns.tools}},
             {{{"images", "videos", "audios"}, "Only text is trained on: remove the column, or use other data."},
              {{"chosen", "rejected", "kto_tag"}, "Preference data needs another loss: use rows with one answer."}},
             warnings);
  if (alpaca) {
    columns.messages.clear();
    if (columns.prompt.empty() && columns.query.empty()) {
      refuse(source, R"("columns" lacks "prompt"; once "columns" is present, none of its defaults apply. )"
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
}

// A file, or a folder's files by name, hidden ones left out.
std::vector<Path> list_files(const DataSource& source, const Path& path) {
  std::error_code error;
  std::vector<Path> files;
  if (fs::is_directory(path, error)) {
    for (fs::directory_iterator item(path, error), end; !error && item != end; item.increment(error)) {
      if (!item->path().filename().string().starts_with('.')) files.push_back(item->path());
    }
  } else {
    files.push_back(path);
  }
  if (error) refuse(source, fmt::format("{} cannot be read: {}. Check \"file_name\".", path.string(), error.message()));
  if (files.empty()) refuse(source, fmt::format("the folder {} has no files. Check \"file_name\".", path.string()));
  std::ranges::sort(files);
  for (const Path& file : files) {
    const std::string extension = lower(file.extension().string());
    if (extension == ".json" || extension == ".jsonl") continue;
    refuse(source, fmt::format("{} is not a .json or .jsonl file, and no other type is read. Convert it to JSON Lines, "
                               "or leave it out.",
                               file.string()));
  }
  return files;
}

DataSource read_entry(const Json& entry, std::string label, const Path& dir, std::vector<std::string>& warnings) {
  DataSource source{.label = std::move(label)};
  check_keys(source, entry.is_object() ? entry : Json::object(),
             {"file_name", "formatting", "columns", "tags", "split", "subset", "folder", "file_sha1"},
             {{{"hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"},
               "Save the rows as JSON Lines, and put \"file_name\" in its place."},
              {{"ranking"}, "Preference data needs another loss: use rows with one answer."},
              {{"num_samples"}, "Remove it; `max_samples` in the job keeps the first rows of each data set."}},
             warnings);
  if (const std::string split = text_of(source, entry, "split"); !split.empty() && split != "train") {
    refuse(source, "a local file has no \"split\" but \"train\". Remove the key.");
  }
  const std::string file_name = text_of(source, entry, "file_name");
  if (file_name.empty()) refuse(source, R"(it names no file. Write it as {"file_name": "rows.json"}.)");
  read_layout(source, entry, warnings);
  source.files = list_files(source, dir / file_name);
  return source;
}

}  // namespace

std::vector<DataSource> find_sources(const DataSettings& settings, std::vector<std::string>& warnings) {
  const Path path = settings.dir / "dataset_info.json";
  if (settings.datasets.empty()) {
    throw UserError(fmt::format("The job names no data. Set `dataset` to one or more names from {}.", path.string()));
  }
  if (std::error_code ignored; !fs::exists(path, ignored)) {
    throw UserError(
        fmt::format("{}: there is no such file. Set `dataset_dir` to the folder that has it, or write one such as "
                    "{{{}: {{\"file_name\": \"rows.json\"}}}}.",
                    path.string(), in_quotes(settings.datasets.front())));
  }
  const Json info = read_json_object(path);
  std::vector<DataSource> sources;
  std::set<std::string> seen;
  for (const std::string& name : settings.datasets) {
    if (!info.contains(name)) {
      std::vector<std::string> names;
      for (auto item = info.begin(); item != info.end(); ++item) names.push_back(item.key());
      throw UserError(fmt::format("{}: there is no data set {}. Add an entry for it, or correct `dataset`.{}",
                                  path.string(), in_quotes(name), did_you_mean(name, names)));
    }
    if (!seen.insert(name).second) {
      warnings.push_back(fmt::format("`dataset` repeats {}, which is read once.", in_quotes(name)));
      continue;
    }
    std::string label = fmt::format("{}: data set {}", path.string(), in_quotes(name));
    sources.push_back(read_entry(member(info, name), std::move(label), settings.dir, warnings));
  }
  return sources;
}

}  // namespace shardfit
