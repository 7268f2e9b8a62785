#include "checkpoint/own_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "dataset/checksum.h"
#include "weights/safetensors.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 4> kPartNames = {"model", "card", "results", "logs"};
constexpr Bytes kLargestReadAgain = mib(64);
constexpr std::size_t kMostFilesNamed = 5;

int64_t modified_time(const Path& file) { return fs::last_write_time(file).time_since_epoch().count(); }

[[noreturn]] void cannot_change(const fs::filesystem_error& error) {
  throw RunError(fmt::format("{}: {}. Check the folder's free space and permissions.", error.path1().string(),
                             error.code().message()));
}

Path place_aside(const Path& folder, const FileNames& names) {
  Path aside = folder / kSetAsideFolder;
  const auto clashes = [&aside](const std::string& name) { return is_taken(aside / name); };
  for (int number = 2; std::ranges::any_of(names, clashes); ++number) {
    aside = folder / kSetAsideFolder / std::to_string(number);
  }
  return aside;
}

void move_entry(const Path& from, const Path& to) {
  try {
    fs::create_directories(to.parent_path());
    fs::rename(from, to);
  } catch (const fs::filesystem_error& error) {
    cannot_change(error);
  }
}

}  // namespace

OwnFiles::OwnFiles(Path folder) : folder_(std::move(folder)) {
  if (!is_file(folder_ / kOwnFilesRecord)) return;
  try {
    const nlohmann::json files = nlohmann::json::parse(read_file(folder_ / kOwnFilesRecord, mib(16)));
    for (const auto& [name, file] : files.items()) {
      const auto part = std::ranges::find(kPartNames, file.at("part").get<std::string>());
      if (part == kPartNames.end() || !stays_inside_folder(name)) continue;
      Entry& entry = entries_[name] = {.part = static_cast<Part>(part - kPartNames.begin())};
      entry.open = file.value("open", false);
      if (entry.open) continue;
      file.at("bytes").get_to(entry.bytes);
      file.at("modified").get_to(entry.modified);
      file.at("xxh3_128").get_to(entry.checksum);
    }
  } catch (const nlohmann::json::exception&) {
    entries_.clear();
  } catch (const UserError&) {
    entries_.clear();
  }
}

FileNames OwnFiles::names() const {
  FileNames names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

FileNames OwnFiles::names(Part part) const {
  FileNames found = names();
  std::erase_if(found, [&](const std::string& name) { return entries_.at(name).part != part; });
  return found;
}

bool OwnFiles::owns(const std::string& name) const {
  const auto found = entries_.find(name);
  const Path file = folder_ / name;
  if (found == entries_.end()) return false;
  const Entry& entry = found->second;
  try {
    if (!fs::is_regular_file(fs::symlink_status(file))) return false;
    if (entry.open) return true;
    if (static_cast<int64_t>(fs::file_size(file)) != entry.bytes) return false;
    if (modified_time(file) == entry.modified) return true;
    return !entry.checksum.empty() && checksum_of(File::open_for_reading(file)) == entry.checksum;
  } catch (const std::runtime_error&) {
    return false;
  }
}

bool OwnFiles::is_older(const std::string& name, const std::string& other) const {
  const auto is_recorded = [this](const std::string& file) {
    return entries_.contains(file) && !entries_.at(file).open;
  };
  return is_recorded(name) && is_recorded(other) && entries_.at(name).modified < entries_.at(other).modified;
}

FileNames OwnFiles::in_the_way_of(const FileNames& names) const {
  std::set<std::string> found;
  for (const std::string& name : names) {
    if (is_taken(folder_ / name) && !owns(name)) found.insert(name);
    for (Path above = Path(name).parent_path(); !above.empty(); above = above.parent_path()) {
      std::error_code absent;
      if (is_taken(folder_ / above) && !fs::is_directory(folder_ / above, absent)) found.insert(above);
    }
  }
  return {found.begin(), found.end()};
}

void OwnFiles::claim(const FileNames& names, Part part) {
  set_foreign_files_aside(folder_, in_the_way_of(names));
  for (const std::string& name : names) entries_[name] = {.part = part, .open = true};
  store();
}

void OwnFiles::record(const FileNames& names, Part part, const std::map<std::string, std::string>& checksums) {
  try {
    for (const std::string& name : names) {
      const Path file = folder_ / name;
      if (!is_file(file)) {
        entries_.erase(name);
        continue;
      }
      Entry entry{.part = part, .bytes = static_cast<int64_t>(fs::file_size(file)), .modified = modified_time(file)};
      if (checksums.contains(name)) {
        entry.checksum = checksums.at(name);
      } else if (Bytes{entry.bytes} <= kLargestReadAgain) {
        entry.checksum = checksum_of(File::open_for_reading(file));
      }
      entries_[name] = std::move(entry);
    }
  } catch (const fs::filesystem_error& error) {
    cannot_change(error);
  }
  store();
}

void OwnFiles::write(const std::string& name, std::string_view content, Part part) {
  claim({name}, part);
  write_file(folder_ / name, content);
  record({name}, part);
}

void OwnFiles::remove(const FileNames& names) {
  bool forgot = false;
  for (const std::string& name : names) {
    if (owns(name)) {
      std::error_code error;
      fs::remove(folder_ / name, error);
      if (error) cannot_change(fs::filesystem_error("", folder_ / name, error));
      for (Path above = Path(name).parent_path(); !above.empty(); above = above.parent_path()) {
        if (!fs::is_symlink(folder_ / above, error)) fs::remove(folder_ / above, error);  // Fails unless it is empty.
      }
    }
    forgot |= entries_.erase(name) > 0;
  }
  if (forgot) store();
}

void OwnFiles::store() const {
  if (std::error_code absent; entries_.empty()) {  // Needs no room, so a checkpoint can be removed from a full disk.
    fs::remove(folder_ / kOwnFilesRecord, absent);
    return;
  }
  nlohmann::json files;
  for (const auto& [name, entry] : entries_) {
    nlohmann::json& file = files[name] =
        entry.open ? nlohmann::json{{"open", true}}
                   : nlohmann::json{{"bytes", entry.bytes}, {"modified", entry.modified}, {"xxh3_128", entry.checksum}};
    file["part"] = kPartNames.at(static_cast<std::size_t>(entry.part));
  }
  write_file(folder_ / kOwnFilesRecord, files.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
}

bool is_taken(const Path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

FileNames files_below(const Path& folder) {
  FileNames names;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, absent)) {
    if (!fs::is_directory(entry.symlink_status())) names.push_back(entry.path().lexically_relative(folder));
  }
  std::ranges::sort(names);
  return names;
}

Path move_aside(const Path& folder, const std::string& name, const std::string& new_name) {
  Path target = place_aside(folder, {new_name}) / new_name;
  move_entry(folder / name, target);
  return target;
}

void set_foreign_files_aside(const Path& folder, const FileNames& names) {
  if (names.empty()) return;
  const Path aside = place_aside(folder, names);
  for (const std::string& name : names) {
    if (is_taken(folder / name)) move_entry(folder / name, aside / name);  // Unless it has gone with its folder.
  }
  const bool one = names.size() == 1;
  log_warning(fmt::format("{} {} in the way. shardfit has no record of writing {}, so {} now in {}.",
                          first_few(names, kMostFilesNamed), one ? "was" : "were",
                          one ? "it as it is" : "them as they are", one ? "it is" : "they are", aside.string()));
}

}  // namespace shardfit
