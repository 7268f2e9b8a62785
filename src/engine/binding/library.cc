#include "binding/library.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "binding/gatherer.h"
#include "binding/json_config.h"
#include "binding/state_files.h"
#include "binding/tensor_pool.h"
#include "config/schedule.h"
#include "hardware/machine.h"
#include "train/loss_scaler.h"

namespace shardfit {
namespace {

using Integers = std::vector<int64_t>;
using Numbers = std::vector<double>;
using Texts = std::vector<std::string>;

const Platform* library_platform = nullptr;
Session* open_session = nullptr;  // Never destroyed: its threads may be waiting for ranks that have ended.

// The scope of one call from Python.
class Call {
 public:
  Call() : lock_(session().mutex()) {}

  static Session& session() {
    SHARDFIT_ASSERT(open_session != nullptr);
    return *open_session;
  }

 private:
  std::lock_guard<std::recursive_mutex> lock_;
  c10::InferenceMode lasting_tensors_{false};  // Whatever the script has set.
  at::AutoDispatchBelowADInplaceOrView no_autograd_;
};

DType dtype_of(at::ScalarType type) {
  return type == at::kFloat ? DType::kFloat32 : type == at::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

Spread spread_of(const Integers& elements) { return {elements.at(0), elements.at(1), elements.at(2)}; }

std::vector<Bundle> bundles_of(const Texts& bundle_names, const Integers& trained, const Integers& counts,
                               const Texts& names, const Integers& sizes) {
  std::vector<Bundle> bundles(bundle_names.size());
  std::size_t next = 0;
  for (std::size_t i = 0; i < bundles.size(); ++i) {
    bundles[i].name = bundle_names[i];
    bundles[i].trained = trained.at(i) != 0;
    for (int64_t left = counts.at(i); left > 0; --left, ++next) {
      bundles[i].parameters.push_back({names.at(next), sizes.at(next)});
    }
  }
  return bundles;
}

// Kinds, arrays, bundles, groups and parameters go by their numbers.
class PythonState : public torch::CustomClassHolder {
 public:
  PythonState(const Texts& bundle_names, const Integers& trained, const Integers& counts, const Texts& names,
              const Integers& sizes, int64_t stage, at::ScalarType compute, const std::string& offload_folder)
      : state_(Call::session(), bundles_of(bundle_names, trained, counts, names, sizes),
               {static_cast<int>(stage), dtype_of(compute), offload_folder}),
        gatherer_(state_) {}

  // Queued tasks use the members. After a failure they are skipped, and the wait throws what was reported before.
  ~PythonState() override {
    const Call call;
    try {
      Call::session().finish_work();
    } catch (const std::exception&) {
      return;
    }
  }

  std::vector<Tensor> parameters() { return gatherer_.parameters(); }
  int64_t elements(int64_t kind) { return state_.elements(static_cast<StateKind>(kind)); }
  Integers overhead() { return {gatherer_.planned_memory().count, state_.staging().count}; }

  // On the device, the host and the disk.
  Integers bytes(int64_t kind, const Integers& spread) {
    Integers sizes(3);
    for (const BufferRequest& buffer : state_.buffers(static_cast<StateKind>(kind), spread_of(spread))) {
      sizes[buffer.tier == Tier::kDevice ? 0 : buffer.tier == Tier::kHost ? 1 : 2] += buffer.size.count;
    }
    return sizes;
  }

  void place(int64_t kind, const Integers& spread, bool park_on_disk) {
    const Call call;
    gatherer_.let_go_of_weights();
    state_.place(static_cast<StateKind>(kind), spread_of(spread), park_on_disk ? Tier::kDisk : Tier::kHost);
    gatherer_.find_weights();
  }

  void hold(int64_t bundle) {
    const Call call;
    gatherer_.hold(static_cast<int>(bundle));
  }

  void release(int64_t bundle) {
    const Call call;
    gatherer_.release(static_cast<int>(bundle));
  }

  void prefetch(const Integers& bundles) {
    const Call call;
    gatherer_.prefetch(bundles);
  }

  void add_gradients(int64_t bundle, const c10::List<std::optional<Tensor>>& gradients, double factor) {
    const Call call;
    std::vector<Tensor> values;
    values.reserve(gradients.size());
    for (std::size_t i = 0; i < gradients.size(); ++i) values.push_back(gradients.get(i).value_or(Tensor()));
    state_.add_gradients(state_.layout().bundles.at(bundle), values, factor);
  }

  double finish_gradients(bool is_averaged) {
    const Call call;
    return state_.finish_gradients(is_averaged);
  }

  std::vector<Tensor> average_gradients() {
    const Call call;
    state_.average_gradients();
    return state_.gradient_views();
  }

  void forget_gradients() {
    const Call call;
    state_.forget_gradients();
  }

  // For each parameter: the rate, two betas, epsilon, the decay, and the count of its updates or 0.
  void update(const Numbers& settings, double gradient_scale) {
    const Call call;
    std::vector<ops::AdamStep> steps;
    for (std::size_t i = 0; i + 6 <= settings.size(); i += 6) {
      steps.push_back({.learning_rate = settings[i],
                       .beta1 = settings[i + 1],
                       .beta2 = settings[i + 2],
                       .epsilon = settings[i + 3],
                       .weight_decay = settings[i + 4],
                       .gradient_scale = gradient_scale,
                       .step = static_cast<int64_t>(settings[i + 5])});
    }
    state_.update(steps);
    for (int bundle = 0; bundle < std::ssize(state_.layout().bundles); ++bundle) {
      if (state_.layout().bundles[bundle].trained) gatherer_.refresh(bundle);
    }
  }

  void publish(int64_t bundle) {
    const Call call;
    state_.publish(state_.layout().bundles.at(bundle));
    gatherer_.refresh(static_cast<int>(bundle));
  }

  // Five numbers for each part of a parameter in the bundle's groups, or in this rank's share of them: the group, the
  // parameter, its first element, where that lies in the group or the share, and the count.
  Integers parts(int64_t bundle, bool whole_groups) {
    const Bundle& of = state_.layout().bundles.at(bundle);
    const Sharding& sharding = state_.sharding(of.trained);
    Integers rows;
    for (int group = of.first_group; group < of.end_group; ++group) {
      const Range range = whole_groups ? Range{0, sharding.groups()[group].elements} : sharding.owned(group);
      for (const SegmentPart& part : parts_within(state_.layout().set(of.trained), group, range)) {
        rows.insert(rows.end(), {group, part.parameter, part.first, part.place.begin, part.place.size()});
      }
    }
    return rows;
  }

  Tensor share(int64_t array, int64_t group) {
    const Call call;
    return state_.share(static_cast<ArrayName>(array), static_cast<int>(group));
  }

  void set_share(int64_t array, int64_t group, const Tensor& values) {
    const Call call;
    state_.set_share(static_cast<ArrayName>(array), static_cast<int>(group), values);
  }

  Tensor whole(int64_t array, int64_t group) {
    const Call call;
    return state_.whole(static_cast<ArrayName>(array), static_cast<int>(group));
  }

  // The file's name and checksum.
  Texts save(const std::string& folder, bool with_frozen, bool with_moments) {
    const Call call;
    const CheckedFile file = save_module(state_, folder, with_frozen, with_moments);
    return {file.name, file.checksum};
  }

  void load(const std::string& folder, const Texts& files, const Integers& weights, const Integers& moments) {
    const Call call;
    load_module(state_, folder, files, weights, moments);
  }

 private:
  ModuleState state_;
  Gatherer gatherer_;
};

class PythonLossScaler : public torch::CustomClassHolder {
 public:
  PythonLossScaler(double fixed, int64_t initial_power, int64_t window, int64_t hysteresis, bool consecutive,
                   double minimum)
      : scaler_({fixed, initial_power, window, hysteresis, consecutive, minimum}, DType::kFloat16) {}

  bool can_shrink() { return scaler_.can_shrink(); }
  void observe(bool overflow) { scaler_.observe(overflow); }
  Numbers state() {
    const LossScaler::State& now = scaler_.state();
    return {now.scale, static_cast<double>(now.hysteresis), static_cast<double>(now.good_steps)};
  }
  void restore(const Numbers& state) {
    scaler_.restore({state.at(0), static_cast<int64_t>(state.at(1)), static_cast<int64_t>(state.at(2))});
  }

 private:
  LossScaler scaler_;
};

// `place` has the rank, the world's size, the same two within the node, and the node.
void connect_ranks(const Integers& place, const std::string& address, int64_t port, at::Device device,
                   int64_t silence_seconds, int64_t timeout_seconds) {
  SHARDFIT_ASSERT(open_session == nullptr && place.size() == 5);
  World world;
  world.rank = static_cast<int>(place[0]);
  world.size = static_cast<int>(place[1]);
  world.local_rank = static_cast<int>(place[2]);
  world.local_size = static_cast<int>(place[3]);
  world.node = static_cast<int>(place[4]);
  world.one_machine = world.local_size == world.size || address == kLoopback || address == "localhost";
  world.address = address;
  world.port = static_cast<int>(port);
  world.launcher_serves_store = true;
  open_session = new Session(*library_platform, world, device,
                             {std::chrono::seconds(silence_seconds), std::chrono::seconds(timeout_seconds)});
  if (device.is_cpu()) install_tensor_pool();
}

// The script's own collectives then start behind all of ours.
void wait_for_exchanges(const std::string& action) {
  const Call call;
  if (!action.empty()) Call::session().announce(action);
  Call::session().streams().order_after(Call::session().streams().exchange.last());
}

Numbers sum_over_ranks(const std::string& action, const Numbers& numbers) {
  const Call call;
  return Call::session().sum(action, numbers);
}

void depart_from_ranks() {
  const Call call;
  Call::session().depart();
}

double scheduled_rate(const std::string& type, const Texts& names, const Numbers& values, const std::string& warmup,
                      double peak, int64_t updates) {
  ScheduleSettings settings;
  settings.type = type;
  for (std::size_t i = 0; i < names.size(); ++i) settings.numbers[names[i]] = values.at(i);
  settings.words["warmup_type"] = warmup;
  return LearningRateSchedule(settings, peak, /*total_steps=*/0).rate(updates);
}

std::vector<Tensor> saved_masters(const std::string& folder, const Texts& files, const Texts& names,
                                  const Integers& sizes) {
  const StateReader reader =
      open_state_files(folder, files, [](const StatePiece& piece) { return piece.array == kMasters; });
  std::vector<Tensor> tensors;
  tensors.reserve(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    const Tensor& values = tensors.emplace_back(at::empty({sizes.at(i)}, at::kFloat));
    reader.read(kMasters, names[i], 0, {values.data_ptr<float>(), static_cast<std::size_t>(values.numel())});
  }
  return tensors;
}

void define_operators(torch::Library& library) {
  library.def("connect", &connect_ranks);
  library.def("settle", &wait_for_exchanges);
  library.def("sum", &sum_over_ranks);
  library.def("depart", &depart_from_ranks);
  library.def("read_config", &read_json_config);
  library.def("scheduled_rate", &scheduled_rate);
  library.def("saved_masters", &saved_masters);
  library.def("heap_in_use", []() -> int64_t { return heap_in_use().count; });
  library.def("return_free_memory", &return_free_memory);
  library.def("available_memory", []() -> int64_t { return available_memory().count; });
  library.def("format_bytes", [](int64_t count) -> std::string { return format_bytes({count}); });
  library.def("parse_bytes",
              [](const std::string& text) -> int64_t { return parse_bytes(text).value_or(Bytes{-1}).count; });
  library.def("checksum",
              [](const std::string& path) -> std::string { return checksum_of(File::open_for_reading(path)); });
}

void define_classes(torch::Library& library) {
  library.class_<PythonState>("State")
      .def(torch::init<Texts, Integers, Integers, Texts, Integers, int64_t, at::ScalarType, std::string>())
      .def("parameters", &PythonState::parameters)
      .def("elements", &PythonState::elements)
      .def("overhead", &PythonState::overhead)
      .def("bytes", &PythonState::bytes)
      .def("place", &PythonState::place)
      .def("hold", &PythonState::hold)
      .def("release", &PythonState::release)
      .def("prefetch", &PythonState::prefetch)
      .def("add_gradients", &PythonState::add_gradients)
      .def("finish_gradients", &PythonState::finish_gradients)
      .def("average_gradients", &PythonState::average_gradients)
      .def("forget_gradients", &PythonState::forget_gradients)
      .def("update", &PythonState::update)
      .def("publish", &PythonState::publish)
      .def("parts", &PythonState::parts)
      .def("share", &PythonState::share)
      .def("set_share", &PythonState::set_share)
      .def("whole", &PythonState::whole)
      .def("save", &PythonState::save)
      .def("load", &PythonState::load);
  library.class_<PythonLossScaler>("LossScaler")
      .def(torch::init<double, int64_t, int64_t, int64_t, bool, double>())
      .def("can_shrink", &PythonLossScaler::can_shrink)
      .def("observe", &PythonLossScaler::observe)
      .def("state", &PythonLossScaler::state)
      .def("restore", &PythonLossScaler::restore);
}

}  // namespace

void register_library(const Platform& platform) {
  SHARDFIT_ASSERT(library_platform == nullptr);
  library_platform = &platform;
  // Never destroyed: Python may call it until the process ends.
  static auto* const library = new torch::Library(torch::Library::DEF, "shardfit", std::nullopt, __FILE__, __LINE__);
  define_operators(*library);
  define_classes(*library);
}

}  // namespace shardfit
