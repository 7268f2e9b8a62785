#include "rows/dataset_info.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "rows/data_name.h"
#include "rows/json_value.h"
#include "rows/swift_registry.h"

namespace shardfit {
namespace {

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
              {"kto_tag", &verdicts.rating},
              {"images", &source.image_column}},
             {{{"videos", "audios"}, "Video and audio are not trained on: remove the column, or use other data."}},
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

int64_t checked_samples(const DataSource& source, std::optional<int64_t> count, const char* name) {
  if (!count || *count < 1 || *count > kMostDrawnRows) {
    refuse_source(source, fmt::format("{} must be a whole number from 1 to {}.", name, with_commas(kMostDrawnRows)));
  }
  return *count;
}

// What a job's name for a data set stands for.
struct Lookup {
  DataName name;
  DataSource source;  // With its label and its rules.
  Json registry;      // dataset_info.json, if it was looked at.
  std::string key;    // Of the entry there, if any.
  std::optional<SwiftEntry> swift_entry;
};

Path registry_of(const DataSettings& settings) { return settings.dir / "dataset_info.json"; }

// What the job's name says of subset and split wins.
void read_location(const DataSource& source, const Json& entry, const DataSettings& settings, Location& location) {
  const std::string on_hugging_face = text_of(source, entry, "hf_hub_url");
  const std::string on_modelscope = text_of(source, entry, "ms_hub_url");
  const std::string file_name = text_of(source, entry, "file_name");
  const bool prefers_modelscope = location.hub.value_or(settings.hub.preferred) == Hub::kModelScope;
  if (!on_modelscope.empty() && (prefers_modelscope || on_hugging_face.empty())) {
    location.name = on_modelscope;
    location.hub = Hub::kModelScope;
  } else if (!on_hugging_face.empty()) {
    location.name = on_hugging_face;
    location.hub = Hub::kHuggingFace;
  } else {
    location.name = file_name.empty() ? "" : settings.dir / file_name;
    location.hub.reset();
  }
  // LLaMA-Factory ignores the subset of a file, and only a workbook has any.
  const bool has_subsets = location.hub || !is_file(location.name) || lower(file_name).ends_with(".xlsx");
  const std::string subset = text_of(source, entry, "subset");
  if (location.subsets.empty() && !subset.empty() && has_subsets) location.subsets = {subset};
  if (location.split.empty()) location.split = text_of(source, entry, "split");
  if (location.hub) location.part = text_of(source, entry, "folder");
}

Lookup look_up(const std::string& written, const DataSettings& settings) {
  Lookup found{.source = {.label = written, .formatting = Formatting::kDetected, .rules = settings.rules}};
  const auto is_first = [&](const std::string& name) { return settings.rules.paths_come_first && is_there(name); };
  const auto is_listed = [&](const std::string& name) {
    if (found.registry.is_null() && is_there(registry_of(settings))) {
      found.registry = read_json_object(registry_of(settings));
    }
    return found.registry.contains(name);
  };
  found.name = parse_data_name(written, [&](const std::string& name) {
    return is_there(name) || is_there(settings.dir / name) ||
           (!is_first(name.substr(0, name.find_first_of(":@#"))) && is_listed(name));
  });
  Location& location = found.name.location;
  const std::string name = location.name;
  found.swift_entry = find_swift_entry(name, settings);
  if (found.swift_entry) {
    read_swift_location(*found.swift_entry, settings.hub.preferred, location);
  } else if (!is_first(name) && is_listed(name)) {
    found.key = name;
    found.source = {.label = fmt::format("{}: data set {}", registry_of(settings).string(), in_quotes(name)),
                    .rules = settings.rules};
    read_location(found.source, member(found.registry, name), settings, location);
  } else if (!location.hub && !name.empty() && !is_there(name)) {
    if (is_there(settings.dir / name)) {
      location.name = settings.dir / name;
    } else if (looks_like_hub_id(name) || settings.dir == "ONLINE") {
      location.hub = settings.hub.preferred;
    }
  }
  return found;
}

void read_entry(const Json& entry, const Location& location, const DataSettings& settings, DataSource& source,
                std::vector<std::string>& warnings) {
  std::vector<std::string> known = {"file_name",   "hf_hub_url", "ms_hub_url", "formatting", "columns",   "tags",
                                    "num_samples", "split",      "subset",     "folder",     "file_sha1", "ranking"};
  std::vector<Unsupported> unsupported = {
      {{"script_url"}, R"(Code is never run. Save the rows, and name them as "file_name".)"},
      {{"cloud_file_name"}, R"(Download the file, and name it as "file_name".)"}};
  if (location.hub) {
    known.emplace_back("om_hub_url");
  } else {
    unsupported.push_back({{"om_hub_url"}, R"(Name the data set as "hf_hub_url" or "ms_hub_url".)"});
  }
  check_keys(source, entry.is_object() ? entry : Json::object(), known, unsupported, warnings);
  if (const Json& samples = member(entry, "num_samples"); !samples.is_null()) {
    const double count = samples.is_boolean() ? 0 : number_of(samples).value_or(0);
    const bool is_whole = std::floor(count) == count && std::abs(count) <= kMostDrawnRows;
    source.samples = checked_samples(source, is_whole ? static_cast<int64_t>(count) : 0, "\"num_samples\"");
  }
  if (location.name.empty()) refuse_source(source, R"(it names no file. Write it as {"file_name": "rows.json"}.)");
  read_layout(source, entry, settings.traits(), warnings);
}

[[noreturn]] void refuse_name(const std::string& name, const Json& info, const DataSettings& settings) {
  const std::string registry = registry_of(settings);
  if (!settings.registries.empty()) {
    throw UserError(
        fmt::format(R"({}: there is no such file or folder, and no entry of custom_dataset_info has this as )"
                    R"(its "dataset_name". Correct one of the two.)",
                    in_quotes(name, 400)));
  }
  if (settings.rules.paths_come_first || Path(name).has_extension() || Path(name).has_parent_path()) {
    throw UserError(fmt::format("{}: there is no such file or folder. Check the path{}.", in_quotes(name, 400),
                                Path(name).has_extension() ? "" : "; for an id on a hub, put hf:: or ms:: before it"));
  }
  if (info.is_null()) {
    throw UserError(fmt::format(
        "{}: there is no such file. Set `dataset_dir` to the folder that has it, give `dataset` as the path "
        "of a file, or write one such as {{{}: {{\"file_name\": \"rows.json\"}}}}.",
        registry, in_quotes(name)));
  }
  std::vector<std::string> names;
  for (auto item = info.begin(); item != info.end(); ++item) names.push_back(item.key());
  throw UserError(fmt::format("{}: there is no data set {}. Add an entry for it, or correct `dataset`.{}", registry,
                              in_quotes(name), did_you_mean(name, names)));
}

DataSource find_source(const std::string& written, const DataSettings& settings, std::vector<std::string>& warnings) {
  Lookup found = look_up(written, settings);
  DataSource source = std::move(found.source);
  const Location& location = found.name.location;
  if (found.swift_entry) {
    read_swift_layout(*found.swift_entry, location, source);
  } else if (!found.key.empty()) {
    read_entry(member(found.registry, found.key), location, settings, source, warnings);
  } else if (!location.hub && !is_there(location.name)) {
    refuse_name(location.name, found.registry, settings);
  }
  if (const std::optional<std::string>& samples = found.name.samples) {
    source.samples = checked_samples(source, parse_integer(*samples), "what follows #");
  }
  source.data = find_files(location, source.label, settings, warnings);
  source.introduces_model = Path(location.name).filename() == "self-cognition";
  if (settings.streamed_samples > 0 && source.samples) {  // A draw would need all the rows.
    source.data.most_rows = std::min(source.data.most_rows, *source.samples);
    source.samples.reset();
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

bool is_elsewhere(const std::string& written, const DataSettings& settings) {
  const Lookup found = look_up(written, settings);
  const Location& location = found.name.location;
  const Json& entry = member(found.registry, found.key);
  const auto is_given = [&](const char* key) { return member(entry, key).is_string(); };
  // An entry that names no file is malformed, and reading it says so.
  return location.hub || (!location.name.empty() && !is_there(location.name)) ||
         std::ranges::any_of(std::array{"om_hub_url", "script_url", "cloud_file_name"}, is_given);
}

}  // namespace shardfit
