#include "rows/location.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "companion/companion.h"
#include "config/value.h"
#include "rows/json_value.h"
#include "rows/text_stream.h"
#include "rows/texts.h"

namespace shardfit {
namespace {

using Splits = std::vector<std::string>;

[[noreturn]] void refuse_location(const std::string& label, std::string_view problem) {
  throw UserError(fmt::format("{}: {}", label, problem));
}

// "train+test" or "train[100:600]".
Splits read_split(const std::string& split, const std::string& label, DataFiles& found) {
  const std::size_t open = split.find('[');
  Splits names = split_list(split.substr(0, open), '+');
  if (open == std::string::npos) return names;
  const std::size_t colon = split.find(':', open);
  const auto bound = [&](std::size_t after, std::size_t end, int64_t absent) {
    const std::string_view text = trim(std::string_view(split).substr(after + 1, end - after - 1));
    return text.empty() ? absent : parse_integer(text).value_or(-1);
  };
  const bool is_slice = names.size() == 1 && colon != std::string::npos && split.ends_with(']');
  const int64_t first = is_slice ? bound(open, colon, 0) : -1;
  const int64_t end = is_slice ? bound(colon, split.size() - 1, found.most_rows) : -1;
  if (first < 0 || end <= first) {
    refuse_location(label, fmt::format("the split {} is not read. Slice one split by the numbers of its rows, as in "
                                       "train[:1000]; `#N` draws a sample.",
                                       in_quotes(split)));
  }
  found.first_row = first;
  found.most_rows = end - first;
  return names;
}

bool holds_rows(const Path& file) {
  const std::string name = lower(file.filename().string());
  const std::initializer_list<const char*> others = {".",           "readme",   "license",   "dataset_info",
                                                     "~$",          "_success", "_metadata", "_common_metadata",
                                                     "_committed_", "_started_"};
  return std::ranges::none_of(others, [&](const char* start) { return name.starts_with(start); });
}

// By name, with its folders.
std::vector<Path> entries_of(const Path& folder, const std::string& label) {
  std::error_code error;
  std::vector<Path> files;
  for (std::filesystem::directory_iterator item(folder, error), end; !error && item != end; item.increment(error)) {
    if (holds_rows(item->path())) files.push_back(item->path());
  }
  if (error) {
    refuse_location(label, fmt::format("{} cannot be read: {}. Check the path.", folder.string(), error.message()));
  }
  if (files.empty())
    refuse_location(label, fmt::format("the folder {} has no files. Check the path.", folder.string()));
  std::ranges::sort(files);
  return files;
}

// The split that a word of the file's name stands for, as in test-00000.parquet, or "".
std::string split_of_file(const Path& file) {
  std::string name = lower(file.filename().string());
  std::ranges::replace_if(
      name,
      [](char letter) {
        return contains("-._ 0123456789", {&letter, 1});
      },
      ',');
  for (const std::string& word : split_list(name)) {
    if (word == "train" || word == "training") return "train";
    if (contains(" validation valid dev val ", fmt::format(" {} ", word))) return "validation";
    if (contains(" test testing eval evaluation ", fmt::format(" {} ", word))) return "test";
  }
  return "";
}

// A folder of files alone is read whole, unless their names tell training rows from held-out ones.
void leave_out_other_splits(std::vector<Path>& files, const std::string& label, std::vector<std::string>& warnings) {
  const auto is_held_out = [](const Path& file) {
    return !split_of_file(file).empty() && split_of_file(file) != "train";
  };
  const auto held_out = std::ranges::find_if(files, is_held_out);
  if (held_out == files.end() || std::ranges::count(files, "train", split_of_file) == 0) return;
  warnings.push_back(
      fmt::format("{}: files of other splits than train are not read, such as {}. To read one too, name "
                  "it as a data set of its own.",
                  label, held_out->filename().string()));
  std::erase_if(files, is_held_out);
}

// Without the extensions that only say how the rows are stored.
std::string bare_name(Path file) {
  while (is_binary_format(file) || config::is_one_of(lower(file.extension().string()), ".json .jsonl .csv .tsv .txt")) {
    file.replace_extension();
  }
  return file.filename().string();
}

// A file often lies beside the one that it was unpacked or converted from.
void refuse_second_forms(const std::vector<Path>& files, const std::string& label) {
  std::map<std::string, Path> seen;
  for (const Path& file : files) {
    const auto [other, is_new] = seen.try_emplace(bare_name(file), file);
    if (is_new || !(is_binary_format(file) || is_binary_format(other->second))) continue;
    refuse_location(label, fmt::format("{} and {} may hold the same rows, which would be read twice. Name the files to "
                                       "read, or move one out of the folder.",
                                       other->second.filename().string(), file.filename().string()));
  }
}

// Of names such as train-00000-of-00003.parquet. Some people fetch only a few shards on purpose.
void warn_of_missing_shards(const std::vector<Path>& files, const std::string& label,
                            std::vector<std::string>& warnings) {
  std::map<std::pair<std::string, int64_t>, int64_t> present;  // By the start of their names and their stated count.
  for (const Path& file : files) {
    const std::string name = bare_name(file);
    const std::size_t of = name.rfind("-of-");
    if (of == std::string::npos) continue;
    const std::string rest = name.substr(of + 4);
    const int64_t stated = parse_integer(rest.substr(0, rest.find('-'))).value_or(0);
    ++present[{name.substr(0, name.find_last_not_of("0123456789", of - 1) + 1), stated}];
  }
  for (const auto& [set, count] : present) {
    if (count >= set.second) continue;
    warnings.push_back(fmt::format("{}: it has only {} of the {} shards {}*. If all are meant, fetch the rest.", label,
                                   count, set.second, set.first));
  }
}

// What save_to_disk wrote for one split. Empty if the folder is something else.
std::vector<Path> saved_shards(const Path& folder, const std::string& label) {
  if (!is_file(folder / "state.json") || !is_file(folder / "dataset_info.json")) return {};
  const Json state = read_json_object(folder / "state.json");
  std::vector<Path> files;
  for (const Json& shard : member(state, "_data_files")) {
    const Json& name = member(shard, "filename");
    if (!name.is_string() || !stays_inside_folder(name.get<std::string>())) {
      refuse_location(label, fmt::format("{} is damaged. Save the data set again.", (folder / "state.json").string()));
    }
    files.push_back(folder / name.get<std::string>());
  }
  if (files.empty()) refuse_location(label, fmt::format("{} has no rows. Save it again.", folder.string()));
  return files;
}

std::vector<Path> saved_splits(const Path& folder, const Splits& splits, const std::string& label) {
  std::vector<Path> files;
  for (const std::string& split : splits.empty() ? Splits{"train"} : splits) {
    const std::vector<Path> shards = saved_shards(folder / split, label);
    if (shards.empty()) {
      const Json listed = member(read_json_object(folder / "dataset_dict.json"), "splits");
      refuse_location(label, fmt::format("there is no split {}. Name one of {}, as in {}@SPLIT.", in_quotes(split),
                                         python_json(listed), folder.string()));
    }
    files.insert(files.end(), shards.begin(), shards.end());
  }
  return files;
}

Json wanted_of(const Location& location, const Splits& splits) {
  return {{"subsets", location.subsets}, {"splits", splits}, {"part", location.part}};
}

std::vector<Path> files_in_folder(const Location& location, const Splits& splits, const std::string& label,
                                  std::vector<std::string>& warnings) {
  const Path folder = location.name;
  const bool is_whole = location.subsets.empty() && (splits.empty() || splits == Splits{"train"});
  if (location.subsets.empty() && is_file(folder / "dataset_dict.json")) return saved_splits(folder, splits, label);
  if (std::vector<Path> shards = saved_shards(folder, label); !shards.empty()) {
    if (!is_whole) refuse_location(label, "this folder is one split of one subset. Name neither.");
    return shards;
  }
  std::vector<Path> files = entries_of(folder, label);
  const Path card = folder / "README.md";
  if (is_whole && std::ranges::all_of(files, is_file) && !(is_file(card) && contains(read_file(card), "\nconfigs:"))) {
    leave_out_other_splits(files, label, warnings);
    refuse_second_forms(files, label);
    return files;
  }
  Json arguments = wanted_of(location, splits);
  arguments["folder"] = location.name;
  files.clear();
  for (const Json& name : Companion("rows").call("find_in_folder", arguments)) {
    files.push_back(folder / name.get<std::string>());
  }
  return files;
}

void find_on_hub(const Location& location, const Splits& splits, const HubAccess& access, DataFiles& found) {
  HubFiles hub{.id = location.name, .on_modelscope = location.hub == Hub::kModelScope, .revision = location.revision};
  Json arguments = wanted_of(location, splits);
  arguments["repository"] = repository_of(hub, access);
  arguments["records"] = (cache_root().empty() ? Path() : cache_root() / "hub").string();
  const Json listing = Companion("rows").call("find_on_hub", arguments);
  hub.revision = listing.at("revision").get<std::string>();
  const std::string version = listing.at("version").get<std::string>().substr(0, 12);
  for (const Json& file : listing.at("files")) {
    hub.paths.push_back(file.at(0).get<std::string>());
    hub.checksums.push_back(file.at(1).get<std::string>());
    found.files.emplace_back(
        fmt::format("{}://datasets/{}@{}/{}", hub.on_modelscope ? "ms" : "hf", hub.id, version, hub.paths.back()));
  }
  found.hub = std::move(hub);
}

}  // namespace

DataFiles find_files(const Location& location, const std::string& label, const DataSettings& settings,
                     std::vector<std::string>& warnings) {
  DataFiles found;
  const Splits splits = read_split(location.split, label, found);
  if (location.hub) {
    find_on_hub(location, splits, settings.hub, found);
  } else if (std::error_code absent; std::filesystem::is_directory(location.name, absent)) {
    found.files = files_in_folder(location, splits, label, warnings);
    warn_of_missing_shards(found.files, label, warnings);
  } else if ((!splits.empty() && splits != Splits{"train"}) || location.subsets.size() > 1) {
    refuse_location(label, R"(a file has no split but "train", and no subset but a workbook's sheet. Remove it.)");
  } else {
    found.files = {location.name};
    found.sheet = join(location.subsets);
  }
  return found;
}

Json repository_of(const HubFiles& files, const HubAccess& access) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return {{"id", files.id},
          {"revision", files.revision},
          {"cache_dir", or_null(access.cache_dir)},
          {"token", or_null((files.on_modelscope ? access.modelscope_token : access.hugging_face_token).reveal())},
          {"on_modelscope", files.on_modelscope}};
}

}  // namespace shardfit
