#include "checkpoint/manifest.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/text.h"
#include "dataset/checksum.h"
#include "weights/safetensors.h"

namespace shardfit {
namespace {

using nlohmann::json;

constexpr std::string_view kBeforeChecksum = "{\n  \"checksum\": \"";
constexpr std::string_view kAfterChecksum = "\",\n";
constexpr std::size_t kFirstChecked = kBeforeChecksum.size() + kChecksumDigits + kAfterChecksum.size();
constexpr std::string_view kFormat = "shardfit checkpoint";

constexpr int64_t kMostSteps = 1'000'000'000'000'000;
constexpr int64_t kMostRanks = 1 << 20;
constexpr int64_t kMostTokens = int64_t{1} << 40;
constexpr std::array<std::string_view, 3> kRoles = {"weights", "state", "log"};
constexpr std::array<std::string_view, 3> kGroupings = {"none", "micro-batch", "rank's step"};
constexpr std::array kTypeNames = {name_of(DType::kFloat32), name_of(DType::kBFloat16), name_of(DType::kFloat16)};

// A value and its place in the manifest. Each accessor throws UserError for a value of another kind.
class Field {
 public:
  Field(const json& value, const std::string& source, std::string place = "")
      : value_(value), source_(source), place_(std::move(place)) {}

  Field operator[](const std::string& key) const {
    const std::string place = place_.empty() ? key : place_ + "." + key;
    if (!value_.is_object()) expected("an object");
    const auto found = value_.find(key);
    if (found == value_.end()) throw UserError(fmt::format("{}: {} is missing.", source_, in_quotes(place)));
    return {*found, source_, place};
  }

  bool has(const std::string& key) const { return value_.contains(key); }
  bool is_null() const { return value_.is_null(); }

  int64_t integer(int64_t least = 0, int64_t most = kMostSteps) const {
    const bool fits = value_.is_number_integer() &&
                      (!value_.is_number_unsigned() || value_.get<uint64_t>() <= static_cast<uint64_t>(most));
    if (!fits || value_.get<int64_t>() < least) expected(fmt::format("a whole number from {} to {}", least, most));
    return value_.get<int64_t>();
  }

  double number() const {
    if (!value_.is_number()) expected("a number");
    return value_.get<double>();
  }

  bool flag() const {
    if (!value_.is_boolean()) expected("true or false");
    return value_.get<bool>();
  }

  const std::string& text() const {
    if (!value_.is_string()) expected("a string");
    return value_.get_ref<const std::string&>();
  }

  template <class Enum>
  Enum choice(const std::array<std::string_view, 3>& names) const {
    const auto found = std::ranges::find(names, text());
    if (found == names.end()) expected(fmt::format("{}, {} or {}", names[0], names[1], names[2]));
    return static_cast<Enum>(found - names.begin());
  }

  std::vector<Field> items() const {
    if (!value_.is_array()) expected("a list");
    std::vector<Field> items;
    for (const json& item : value_) items.emplace_back(item, source_, fmt::format("{}[{}]", place_, items.size()));
    return items;
  }

  Facts facts() const {
    if (!value_.is_object()) expected("an object");
    Facts facts;
    for (const auto& [key, value] : value_.items()) facts[key] = (*this)[key].text();
    return facts;
  }

  [[noreturn]] void expected(std::string_view kind) const {
    throw UserError(fmt::format("{}: {} is not {}.", source_, place_.empty() ? "the file" : in_quotes(place_), kind));
  }

 private:
  const json& value_;
  const std::string& source_;
  std::string place_;
};

// Not parse_json(), whose objects are searched linearly: a manifest has a key for every tensor.
json parse_document(std::string_view text, const std::string& source) {
  const auto limit_depth = [&source](int depth, json::parse_event_t /*event*/, json& /*value*/) {
    if (depth > kMaxJsonDepth) throw UserError(fmt::format("{}: it is nested over {} deep.", source, kMaxJsonDepth));
    return true;
  };
  json document = json::parse(text, limit_depth, /*allow_exceptions=*/false);
  if (document.is_discarded()) throw UserError(source + ": this is not valid JSON.");
  return document;
}

json json_of(const std::optional<Scored>& scored) {
  return scored ? json{{"step", scored->step}, {"value", scored->value}} : json();
}

std::optional<Scored> read_scored(const Field& field) {
  if (field.is_null()) return std::nullopt;
  return Scored{field["step"].integer(), field["value"].number()};
}

json json_of(const LossTrend& trend) {
  const LossTrend::Low& low = trend.low;
  return {{"steps", trend.steps},
          {"last", trend.last},
          {"mean", trend.mean},
          {"jitter", trend.jitter},
          {"low", {{"step", low.step}, {"mean", low.mean}, {"noise", low.noise}, {"margin", low.margin}}},
          {"diverged_step", trend.diverged_step}};
}

LossTrend read_trend(const Field& field) {
  const Field low = field["low"];
  return {.steps = field["steps"].integer(),
          .last = field["last"].number(),
          .mean = field["mean"].number(),
          .jitter = field["jitter"].number(),
          .low = {low["step"].integer(), low["mean"].number(), low["noise"].number(), low["margin"].number()},
          .diverged_step = field["diverged_step"].integer()};
}

json json_of(const LoopState& state) {
  const Standings& standings = state.standings;
  return {{"step", state.step},
          {"data_step", state.data_step},
          {"updates", state.updates},
          {"adam_steps", state.adam_steps},
          {"loss_scale", state.loss_scale},
          {"hysteresis", state.hysteresis},
          {"good_steps", state.good_steps},
          {"failures", state.failures},
          {"plateau_losses", state.plateau_losses},
          {"metric", standings.metric},
          {"best", json_of(standings.best)},
          {"evaluations_since_best", standings.evaluations_since_best},
          {"best_checkpoint", json_of(standings.best_checkpoint)},
          {"best_folder", standings.best_folder},
          {"trend", json_of(state.trend)},
          {"sound_step", state.sound_step}};
}

LoopState read_state(const Field& field) {
  LoopState state{.step = field["step"].integer(),
                  .data_step = field["data_step"].integer(),
                  .updates = field["updates"].integer(),
                  .adam_steps = field["adam_steps"].integer(),
                  .loss_scale = field["loss_scale"].number(),
                  .hysteresis = field["hysteresis"].integer(),
                  .good_steps = field["good_steps"].integer(),
                  .failures = field["failures"].integer(),
                  .standings = {.metric = field["metric"].text(),
                                .best = read_scored(field["best"]),
                                .evaluations_since_best = field["evaluations_since_best"].integer(),
                                .best_checkpoint = read_scored(field["best_checkpoint"]),
                                .best_folder = field["best_folder"].text()}};
  if (state.loss_scale <= 0) field["loss_scale"].expected("positive");
  for (const Field& loss : field["plateau_losses"].items()) {
    state.plateau_losses.push_back(loss.is_null() ? std::nan("") : loss.number());
  }
  if (field.has("trend")) state.trend = read_trend(field["trend"]);
  if (field.has("sound_step")) state.sound_step = field["sound_step"].integer();
  return state;
}

json json_of(const BatchSettings& batch) {
  json all = {{"rows_per_rank", batch.rows_per_rank}, {"accumulation", batch.accumulation}, {"ranks", batch.ranks},
              {"drop_last", batch.drop_last},         {"drop_uneven", batch.drop_uneven},   {"shuffle", batch.shuffle},
              {"shuffle_seed", batch.shuffle_seed}};
  if (batch.grouping != LengthGrouping::kNone)
    all["grouping"] = kGroupings.at(static_cast<std::size_t>(batch.grouping));
  return all;
}

BatchSettings read_batch(const Field& field) {
  using Limits = std::numeric_limits<int64_t>;
  BatchSettings batch;
  batch.ranks = static_cast<int>(field["ranks"].integer(1, kMostRanks));
  batch.rows_per_rank = field["rows_per_rank"].integer(1, kMostSteps / batch.ranks);
  batch.accumulation = field["accumulation"].integer(1, kMostSteps / batch.ranks / batch.rows_per_rank);
  batch.drop_last = field["drop_last"].flag();
  batch.drop_uneven = field["drop_uneven"].flag();
  batch.shuffle = field["shuffle"].flag();
  batch.shuffle_seed = field["shuffle_seed"].integer(Limits::min(), Limits::max());
  if (field.has("grouping")) batch.grouping = field["grouping"].choice<LengthGrouping>(kGroupings);
  return batch;
}

json json_of(const Placement& placement) {
  return {{"ranks", placement.ranks},
          {"stage", placement.stage},
          {"replicas", placement.replicas},
          {"compute_dtype", name_of(placement.compute)},
          {"gradient_dtype", name_of(placement.gradient)},
          {"sweep_tokens", placement.limits.tokens},
          {"sweep_targets", placement.limits.targets},
          {"sweep_rows", placement.limits.rows},
          {"pass_tokens", placement.limits.pass_tokens},
          {"tile_tokens", placement.limits.tile_tokens}};
}

Placement read_placement(const Field& field) {
  const int64_t tokens = field["sweep_tokens"].integer(1, kMostTokens);
  const int64_t pass = field["pass_tokens"].integer(1, tokens);
  return {.ranks = static_cast<int>(field["ranks"].integer(1, kMostRanks)),
          .stage = static_cast<int>(field["stage"].integer(0, 3)),
          .compute = field["compute_dtype"].choice<DType>(kTypeNames),
          .gradient = field["gradient_dtype"].choice<DType>(kTypeNames),
          .limits = {.tokens = tokens,
                     .targets = field["sweep_targets"].integer(1, kMostTokens),
                     .rows = field["sweep_rows"].integer(1, kMostTokens),
                     .pass_tokens = pass,
                     .tile_tokens = field.has("tile_tokens") ? field["tile_tokens"].integer(0, pass - 1) : 0},
          .replicas = field.has("replicas") ? static_cast<int>(field["replicas"].integer(1, kMostRanks)) : 1};
}

json json_of(const RowsFingerprint& rows) {
  return {{"examples", rows.examples}, {"checksum", rows.checksum}, {"files", rows.files}};
}

RowsFingerprint read_rows(const Field& field) {
  return {field["examples"].integer(), field["checksum"].text(), field["files"].facts()};
}

json json_of(const Fingerprint& fingerprint) {
  return {{"train", json_of(fingerprint.train)},
          {"evaluation", json_of(fingerprint.evaluation)},
          {"config", fingerprint.config},
          {"trained", fingerprint.trained},
          {"base", fingerprint.base},
          {"inputs", fingerprint.inputs}};
}

Fingerprint read_fingerprint(const Field& field) {
  return {read_rows(field["train"]), read_rows(field["evaluation"]),
          field["config"].facts(),   field["trained"].facts(),
          field["base"].facts(),     field.has("inputs") ? field["inputs"].facts() : Facts()};
}

json json_of(const Provenance& provenance) {
  json stretches = json::array();
  for (const Provenance::Stretch& stretch : provenance.stretches) {
    stretches.push_back({{"after_step", stretch.after_step}, {"settings", stretch.settings}});
  }
  return {{"run", provenance.run}, {"start", provenance.start}, {"stretches", stretches}};
}

Provenance read_provenance(const Field& field) {
  Provenance provenance{.run = field["run"].integer(), .start = field["start"].text(), .stretches = {}};
  for (const Field& item : field["stretches"].items()) {
    provenance.stretches.push_back({item["after_step"].integer(), item["settings"].facts()});
  }
  if (provenance.stretches.empty()) field["stretches"].expected("a list of one or more");
  return provenance;
}

json json_of(const std::vector<CheckedFile>& files) {
  json list = json::array();
  for (const CheckedFile& file : files) {
    list.push_back({{"name", file.name},
                    {"role", kRoles[static_cast<int>(file.role)]},
                    {"bytes", file.size.count},
                    {"xxh3_128", file.checksum}});
  }
  return list;
}

std::vector<CheckedFile> read_files(const Field& field) {
  std::vector<CheckedFile> files;
  for (const Field& item : field.items()) {
    if (!stays_inside_folder(item["name"].text())) item["name"].expected("a file inside the checkpoint");
    files.push_back({item["name"].text(),
                     item["role"].choice<CheckedFile::Role>(kRoles),
                     {item["bytes"].integer()},
                     item["xxh3_128"].text()});
  }
  return files;
}

}  // namespace

bool Manifest::holds_optimizer() const {
  return std::ranges::count(files, CheckedFile::Role::kState, &CheckedFile::role) > 0;
}

std::string manifest_text(const Manifest& manifest) {
  const json document = {{"format", kFormat},
                         {"version", kCheckpointVersion},
                         {"launch", manifest.launch},
                         {"state", json_of(manifest.state)},
                         {"batch", json_of(manifest.batch)},
                         {"plan", json_of(manifest.placement)},
                         {"fingerprint", json_of(manifest.fingerprint)},
                         {"provenance", json_of(manifest.provenance)},
                         {"files", json_of(manifest.files)}};
  // Without its first line, "{". A path need not be UTF-8.
  const std::string checked = document.dump(2, ' ', false, json::error_handler_t::replace).substr(2) + "\n";
  return fmt::format("{}{}{}{}", kBeforeChecksum, checksum_of(checked), kAfterChecksum, checked);
}

void check_manifest_checksum(std::string_view text, const std::string& source) {
  const std::string_view checked = text.substr(std::min(kFirstChecked, text.size()));
  if (!text.starts_with(fmt::format("{}{}{}", kBeforeChecksum, checksum_of(checked), kAfterChecksum))) {
    throw UserError(source + ": it does not match its checksum, so it has been changed or cut short.");
  }
}

Manifest parse_manifest(std::string_view text, const std::string& source) {
  const json document = parse_document(text, source);
  const Field root(document, source);
  if (root["format"].text() != kFormat) root["format"].expected(in_quotes(kFormat));
  if (const int64_t version = root["version"].integer(1); version > kCheckpointVersion) {
    throw NewerCheckpoint(
        fmt::format("{}: the checkpoint has format version {}, and this shardfit reads up to version {}. Resume with "
                    "the release that wrote it, or a later one.",
                    source, version, kCheckpointVersion));
  }
  return {.launch = root["launch"].text(),
          .state = read_state(root["state"]),
          .batch = read_batch(root["batch"]),
          .placement = read_placement(root["plan"]),
          .fingerprint = read_fingerprint(root["fingerprint"]),
          .files = read_files(root["files"]),
          .provenance = root.has("provenance") ? read_provenance(root["provenance"]) : Provenance()};
}

Manifest read_manifest(const Path& checkpoint) {
  const Path path = checkpoint / kManifestFile;
  if (std::error_code absent; !std::filesystem::exists(path, absent))
    throw UserError(path.string() + ": it is missing.");
  const std::string text = read_file(path, kMaxManifest);
  check_manifest_checksum(text, path);
  return parse_manifest(text, path);
}

}  // namespace shardfit
