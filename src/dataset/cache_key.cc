#include "dataset/cache_key.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "config/job_fields.h"

namespace shardfit {
namespace {

// Each value goes in with its length, so that no two lists of values give the same text.
template <class... Values>
void add_fields(std::string& text, const Values&... values) {
  ((text += fmt::format("{}:{};", fmt::formatted_size("{}", values), values)), ...);
}

void add_stamp(std::string& text, const Path& file) {
  std::error_code ignored;
  add_fields(text, std::filesystem::file_size(file, ignored),
             std::filesystem::last_write_time(file, ignored).time_since_epoch().count());
}

// Names count too, because the stored origins and warnings have them.
void add_source(std::string& text, const DataSource& source, bool streams) {
  const DataFiles& data = source.data;
  const auto& [prompt, query, response, history, messages, system, tools] = source.columns;
  add_fields(text, source.label, static_cast<int>(source.formatting), source.samples.value_or(0), data.files.size());
  add_fields(text, data.sheet, data.first_row, data.most_rows, source.introduces_model, source.image_column);
  for (const auto& [old_name, new_name] : source.renamed_columns) add_fields(text, old_name, new_name);
  add_fields(text, prompt, query, response, history, messages, system, tools);
  add_fields(text, source.verdicts.chosen, source.verdicts.rejected, source.verdicts.rating);
  for (const std::string& column : source.unchecked_columns) add_fields(text, column);
  const auto& [role, content, user, assistant, observation, function, system_tag] = source.tags;
  add_fields(text, role, content, user, assistant, observation, function, system_tag);
  for (const Path& path : data.files) {
    add_fields(text, path.string());
    if (data.hub) continue;  // The name has its version.
    const File file = File::open_for_reading(path);
    if (streams) add_stamp(text, path);  // For all but its start, since most of it may never be read.
    add_fields(text, digest_of(file, streams ? std::min(file.size(), mib(1)) : file.size()).hex());
  }
}

}  // namespace

Digest cache_key(const DataJob& job, const Encoding& encoding) {
  std::string text;
  add_fields(text, kTokenFileVersion);
  add_stamp(text, "/proc/self/exe");  // Another build may tokenise otherwise.
  add_fields(text, encoding.tokenizer.fingerprint(), encoding.encoder.fingerprint(), encoding.vocabulary,
             encoding.cutoff);
  const Json settings = job_fields({.data = job.converter.settings, .embedding = job.converter.embedding},
                                   kOnSelection | kOnEncoding | kOnCache);
  add_fields(text, settings.dump(-1, ' ', false, Json::error_handler_t::replace), job.train.size());
  if (job.converter.reads_images) {  // Where relative paths start.
    const DataSettings& data = job.converter.settings;
    add_fields(text, std::filesystem::current_path().string(), data.images.dir.string(), data.dir.string());
  }
  for (const DataSource& source : job.train) add_source(text, source, job.converter.settings.streamed_samples > 0);
  for (const DataSource& source : job.evaluation) add_source(text, source, /*streams=*/false);
  return digest_of(std::as_bytes(std::span(text)));
}

std::string file_stamps(const DataJob& job) {
  std::string text;
  for (const auto* sources : {&job.train, &job.evaluation}) {
    for (const DataSource& source : *sources) {
      for (const Path& file : source.data.files) add_stamp(text, file);
    }
  }
  return text;
}

}  // namespace shardfit
