// `export`: a model with its adapters merged in.
#include <fmt/core.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/disk_room.h"
#include "checkpoint/embedding_files.h"
#include "checkpoint/merge.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/output_lock.h"
#include "checkpoint/result_files.h"
#include "checkpoint/unused_tensors.h"
#include "cli/commands.h"
#include "run/gguf_export.h"
#include "run/inputs.h"
#include "run/upload.h"
#include "templates/encoding.h"
#include "tuning/merged_adapters.h"
#include "tuning/rope_scaling.h"
#include "tuning/score_head.h"

namespace shardfit {
namespace {

constexpr int kMostThreads = 16;  // More only wait for the disk.

Job job_of(const ExportJob& request) {
  Job job{.model = request.model, .data = request.data, .output = {.dir = request.dir, .overwrite = request.overwrite}};
  job.files = request.files;
  job.output.upload = request.upload;
  for (const Path& adapter : request.adapters) {
    const LoraConfig config = read_lora_config(adapter);
    warn_if_superseded(adapter);
    if (job.model.name_or_path.empty()) job.model = base_of_adapter(adapter, job.model);
    if (config.for_vectors || holds_embedding_model(adapter)) job.data.task = Task::kEmbedding;
    if (std::error_code absent; std::filesystem::equivalent(adapter, request.dir, absent)) {
      throw UserError(fmt::format("{}: export_dir is the adapter's own folder. Choose another.", adapter.string()));
    }
  }
  return job;
}

// The model that the adapters make of `spec`: with their vocabulary, and untied if one of them parted the tie.
std::vector<SavedAdapter> read_adapters(const std::vector<Path>& folders, TunedModel& model) {
  std::vector<SavedAdapter> adapters;
  for (const Path& folder : folders) {
    SavedAdapter& saved = adapters.emplace_back(read_adapter(folder, model.spec));
    if (!saved.config.keeps_tie) model.untied |= untie_if_trained(model.spec, saved.config.trained_whole);
  }
  return adapters;
}

// An adapter's embedding has no rows for tokens that came after it.
void check_vocabularies(const std::vector<SavedAdapter>& adapters, const ModelSpec& spec) {
  for (const SavedAdapter& saved : adapters) {
    for (const TensorSpec& tensor : {spec.embedding, head_tensor(spec)}) {
      const auto stored = saved.whole.find(tensor.name);
      if (stored == saved.whole.end() || stored->second.elements == tensor.elements()) continue;
      throw UserError(fmt::format("{}: {} has too few rows for a vocabulary of {}. Merge this adapter by itself first.",
                                  stored->second.file.string(), tensor.name, with_commas(spec.vocabulary)));
    }
  }
}

// The last adapter's tokenizer has the tokens and the template that it was trained with.
Path tokenizer_folder(const ExportJob& request, const Path& model_folder) {
  const bool from_adapter = !request.adapters.empty() && Tokenizer::exists_in(request.adapters.back());
  return plain_tokenizer_folder(from_adapter ? request.adapters.back() : model_folder);
}

// Fills in `merged`, and returns the adapters.
std::vector<SavedAdapter> prepare_merge(const ExportJob& request, PreparedJob& merged) {
  Job& job = merged.job;
  const Path& folder = merged.model_folder = locate(job.model, ModelFiles::kWeights);
  warn_if_superseded(folder);
  check_output_folder(job.output, folder, "export_dir", "exist_ok");
  TunedModel model{read_scaled_model(folder, request.adapters, job)};
  if (job.data.task == Task::kEmbedding || holds_embedding_model(folder)) {
    job.data.task = Task::kEmbedding;
    job.data.rules = DataRules::kSwift;
    job.data.cutoff_len = 0;
    adopt_embedding_model(folder, request.adapters, job);
    model.spec.head.reset();
    model.spec.has_output = false;
  }
  for (const Path& adapter : request.adapters) {
    const bool in_model = read_lora_config(adapter).for_scores;
    if (in_model || is_file(adapter / kValueHeadFile)) give_score_head(model.spec, in_model, folder);
  }
  fit_to_weights(folder, model.spec);
  job.compute = request.dtype.value_or(model.spec.stored_dtype);
  std::vector<SavedAdapter> adapters = read_adapters(request.adapters, model);

  const Path source = tokenizer_folder(request, folder);
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatFormat> chat;
  if (Tokenizer::exists_in(source)) {
    tokenizer.emplace(source, job.data.added_tokens, job.data.added_special_tokens);
    if (!tokenizer->new_tokens().empty()) grow_vocabulary(model.spec, tokenizer->size());
    if (!job.data.template_name.empty() || job.data.custom_template) {
      const RowEncoder encoder(job.data, *tokenizer, facts_of(job, model.spec, folder), model.spec.max_positions);
      log_remarks({}, encoder.warnings());
      chat = encoder.format();
    }
  }
  check_vocabularies(adapters, model.spec);
  merged.spec = model.spec;
  merged.weights = index_base_weights(folder, model.spec, model.untied);
  for (const SavedAdapter& saved : adapters) {  // The base need not have a score head.
    for (const auto& [name, stored] : saved.whole) {
      if (model.spec.is_score(name)) merged.weights[name] = stored;
    }
  }
  for (const auto& [name, stored] : merged.weights) {  // They may be links.
    check_input_is_safe(job.output, std::filesystem::weakly_canonical(stored.file).parent_path(), "export_dir");
  }
  merged.side_files =
      make_side_files({job, model, folder, source, tokenizer ? &*tokenizer : nullptr, chat ? &*chat : nullptr});
  merged.unused = open_unused_tensors(merged);
  return adapters;
}

void check_gguf(const ExportJob& request, const PreparedJob& merged) {
  if (request.gguf.empty()) return;
  const bool embeds = merged.job.data.task == Task::kEmbedding || is_file(merged.model_folder / "modules.json");
  if (embeds || merged.spec.score) {
    throw UserError(
        "shardfit writes no GGUF of an embedding or reward model, which llama.cpp would take for one that writes text. "
        "Export without gguf, and try llama.cpp's convert_hf_to_gguf.py on the result.");
  }
  check_gguf_can_hold(merged.model_folder, tokenizer_folder(request, merged.model_folder));
  if (merged.spec.tower) log_warning("the GGUF file has no vision tower, so llama.cpp will take text alone.");
}

// A leading folder is what to export, as it is what `chat` talks to.
Arguments with_folder_named(Arguments arguments) {
  if (std::error_code absent; arguments.empty() || !std::filesystem::is_directory(arguments.front(), absent)) {
    return arguments;
  }
  const Path folder = model_in_run(arguments.front());
  arguments.front() = folder;
  const bool is_adapter = is_file(folder / "adapter_config.json");
  arguments.insert(arguments.begin(), is_adapter ? "--adapter_name_or_path" : "--model_name_or_path");
  return arguments;
}

}  // namespace

int export_command(const Arguments& arguments) {
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit should come back as an error that can be explained.
  ExportJob request = load_export_job(with_folder_named(arguments));
  add_base_adapters(request.adapters, request.model.name_or_path, request.warnings);
  log_remarks(request.notes, request.warnings);
  PreparedJob merged{job_of(request)};
  const std::vector<SavedAdapter> adapters = prepare_merge(request, merged);
  check_gguf(request, merged);
  const OutputLock lock(request.dir, "export_dir");
  check_way_is_clear(merged, gguf_file_names(request.gguf), request.overwrite, "export_dir", "exist_ok");
  recover_result(request.dir);
  const int64_t copies = request.gguf.empty() ? 1 : 2;
  check_room(request.dir, result_size(merged) * copies, "the model", "or choose another export_dir");
  prepare_upload(merged.job);

  show_status("Merging");
  ModelWriter writer(merged, request.dir, request.shard_size);
  try {
    merge_adapters(merged, adapters, writer, std::min(usable_cores(), kMostThreads));
    writer.commit();
  } catch (const std::exception&) {
    writer.discard();
    throw;
  }
  log_line(fmt::format("Merged {} into {}, and saved the model in {} to {}.", counted(std::ssize(adapters), "adapter"),
                       merged.job.model.name_or_path, name_of(merged.job.compute), request.dir.string()));
  if (!request.gguf.empty()) {
    show_status("Writing GGUF");
    write_gguf(request.dir, request.gguf);
    log_line(fmt::format("Wrote {} there, for llama.cpp and Ollama.", join(gguf_file_names(request.gguf), " and ")));
  }
  upload_result(merged.job, request.dir);
  return kExitDone;
}

}  // namespace shardfit
