// `chat`: from its settings to a loaded model.
#include "config/chat.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/embedding_files.h"
#include "cli/chat_session.h"
#include "cli/commands.h"
#include "generate/prompts.h"
#include "launch/language_model.h"
#include "run/inputs.h"
#include "run/preparation.h"
#include "templates/image_limits.h"
#include "templates/image_tokens.h"
#include "templates/own_template.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultContext = 8192;
constexpr int64_t kLeastDefaultContext = 512;
constexpr int kFirstCardWithBFloat16 = 80;

int64_t wanted_context(const ChatJob& chat, const ModelSpec& spec) {
  const int64_t context = chat.context.value_or(std::min(spec.max_positions, kDefaultContext));
  return spec.position_limit > 0 ? std::min(context, spec.position_limit) : context;
}

// By preference.
std::vector<DType> types_to_try(const ChatJob& chat, const ModelSpec& spec, const Hardware& hardware) {
  if (chat.dtype) return {*chat.dtype};
  if (hardware.kind == DeviceKind::kCpu) return {DType::kFloat32, spec.stored_dtype};
  const bool lacks_type =
      spec.stored_dtype == DType::kBFloat16 && hardware.ranks.front().compute_capability < kFirstCardWithBFloat16;
  if (lacks_type) return {DType::kFloat32, DType::kFloat16};
  return {spec.stored_dtype};
}

// Gives up first a wider type, and then context, where the user has not chosen them. `beside` is what else takes
// host memory. Throws DoesNotFit.
InferencePlan plan_chat(const ChatJob& chat, const PreparedJob& prepared, const Hardware& hardware, Bytes beside) {
  InferencePlan plan;
  for (int64_t context = wanted_context(chat, prepared.spec);; context = std::max(context / 2, kLeastDefaultContext)) {
    for (const DType type : types_to_try(chat, prepared.spec, hardware)) {
      plan = plan_inference(prepared.spec, prepared.tuning, {type, context}, hardware, beside);
      if (plan.fits) return plan;
    }
    if (chat.context || context <= kLeastDefaultContext) break;
  }
  std::vector<std::string> remedies = {"free or allow more memory"};
  if (plan.shape.compute == DType::kFloat32) remedies.emplace_back("give --infer_dtype bfloat16");
  if (prepared.tuning.packed.empty()) remedies.emplace_back("give --quantization_bit 4");
  if (chat.context) remedies.emplace_back("lower --max_length");
  if (hardware.kind == DeviceKind::kCuda) remedies.emplace_back("give --device cpu");
  throw DoesNotFit(
      fmt::format("the model does not fit, so it was not loaded: {}. Chat holds it whole on one device; {}.",
                  describe_shortfall(plan), join(remedies, ", or ")));
}

// `plan` with room for the largest image that the limits allow, or else for a smaller one. Images take nothing from the
// type and the context that text alone would get.
InferencePlan with_room_for_images(const InferencePlan& plan, const ImageTokens& images, Preparation& inputs,
                                   Bytes beside) {
  constexpr int64_t kLeastTokens = 64;
  constexpr Bytes kPhotoInDecoder = mib(128);  // Of some 12 million pixels.
  inputs.use_tower(true);
  const PreparedJob& prepared = inputs.prepared();
  const ImageFormat& format = images.format();
  const int64_t token_patches = int64_t{format.merge} * format.merge;
  InferenceShape shape = plan.shape;
  beside += kImageProcessMemory + kPhotoInDecoder + Bytes{format.patch_bytes()} * token_patches * shape.context;
  int64_t tokens = images.sizer().most_tokens();
  if (format.fixed_side == 0) tokens = std::min(tokens, shape.context);
  do {
    shape.image_patches = tokens * token_patches;
    InferencePlan wider = plan_inference(prepared.spec, prepared.tuning, shape, plan.hardware, beside);
    if (wider.fits) return wider;
  } while (format.fixed_side == 0 && (tokens /= 2) >= kLeastTokens);
  inputs.use_tower(false);
  log_note("memory has no room for images beside this context. Lower --max_length to make some.");
  return plan;
}

void remark_on_context(const ChatJob& chat, const ModelSpec& spec, int64_t context) {
  if (context < wanted_context(chat, spec)) {
    log_note(fmt::format("memory has room for a context of {} only.", counted(context, "token")));
  } else if (context < chat.context) {
    log_note(fmt::format("max_length is lowered to {}: the model has no more positions.", with_commas(context)));
  } else if (context > spec.max_positions) {
    log_warning(fmt::format("the model was made for {}, so its answers beyond that may make no sense.",
                            counted(spec.max_positions, "token")));
  }
}

// Where the record of the training is.
Path trained_folder(const PreparedJob& prepared) {
  const std::vector<Path>& adapters = prepared.job.tuning.adapters;
  return adapters.empty() ? prepared.model_folder : adapters.front();
}

Dialogue start_dialogue(const ChatJob& chat, const Preparation& inputs) {
  const PreparedJob& prepared = inputs.prepared();
  const Path folder = trained_folder(prepared);
  if (holds_embedding_model(folder)) {
    throw UserError(folder.string() + ": this is an embedding model, which gives no answers. Use `shardfit embed`.");
  }
  DataSettings settings = prepared.job.data;
  const bool as_trained =
      adopt_trained_template(inputs.tokenizer(), inputs.facts(), folder, chat.enable_thinking, settings);
  adopt_image_limits(folder, settings);
  Dialogue dialogue(settings, inputs.tokenizer(), inputs.facts(), prepared.spec, chat.enable_thinking.value_or(false));
  dialogue.offer_tools(chat.tools);
  const bool only_continues = dialogue.encoder().format().template_name == "empty";
  if (!as_trained && !only_continues && !dialogue.encoder().warnings().empty()) {
    log_warning(
        fmt::format("the template {} is not this model's own. Unless it was trained with it, expect poor answers.",
                    in_quotes(dialogue.encoder().format().template_name)));
  }
  return dialogue;
}

}  // namespace

int chat_command(Arguments arguments) {
  const bool json = take_flag(arguments, "json");
  if (!arguments.empty() && arguments.front().ends_with(".gguf") && is_file(arguments.front())) {
    throw UserError(arguments.front() + ": GGUF is not read. Give the model's folder, or run this file in llama.cpp.");
  }
  if (!arguments.empty()) arguments.front() = model_in_run(arguments.front());
  ChatJob chat = load_chat_job(std::move(arguments));
  if (ModelSettings& model = chat.job.model; model.name_or_path.empty()) {
    const Path& adapter = chat.job.tuning.adapters.front();
    model = base_of_adapter(adapter, model);
    if (model.name_or_path.empty())
      throw UserError(adapter.string() + ": there is no adapter_config.json here. Give an adapter's folder.");
  }
  Preparation inputs(chat.job, Purpose::kTrain, {.frozen = true});
  const PreparedJob& prepared = inputs.prepared();
  Dialogue dialogue = start_dialogue(chat, inputs);
  const ChatFormat& format = dialogue.encoder().format();
  std::vector<std::string> warnings = inputs.warnings();
  const Decoding decoding = choose_decoding(prepared.job, prepared.model_folder, format.stop_ids, warnings);
  log_remarks(inputs.notes(), warnings);

  const Hardware hardware = probe_hardware(prepared.job, 1);
  check_engine_runs(hardware);
  const bool runs_own = format.template_name.empty();
  const Bytes beside = runs_own ? kTemplateProcessMemory : Bytes{};
  plan_chat(chat, prepared, hardware, beside);  // A model that does not fit is not downloaded.
  inputs.find_weights();
  InferencePlan plan = plan_chat(chat, prepared, hardware, beside);
  if (const ImageTokens* images = dialogue.encoder().images()) {
    plan = with_room_for_images(plan, *images, inputs, beside);
    inputs.find_weights();
  }
  remark_on_context(chat, prepared.spec, plan.shape.context);

  show_status("Loading the weights");
  const std::unique_ptr<LanguageModel> model = load_language_model(prepared, plan);
  log_line(fmt::format("{}{} on the {} in {}: {}, a context of {}, {}.", prepared.job.model.name_or_path,
                       prepared.tuning.adapters.empty() ? "" : " with " + trained_folder(prepared).string(),
                       hardware.ranks.front().name, name_of(plan.shape.compute),
                       runs_own ? "its own template" : "template " + format.template_name,
                       counted(plan.shape.context, "token"), describe(decoding.sampling)));
  const std::uint64_t seed = chat.seed ? *chat.seed : std::random_device()();
  converse({inputs.tokenizer(), dialogue, decoding, *model, plan.shape.context, seed, json, plan.shape.image_patches});
  return kExitDone;
}

}  // namespace shardfit
