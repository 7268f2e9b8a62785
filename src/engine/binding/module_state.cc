#include "binding/module_state.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "base/error.h"
#include "plan/buffers.h"

namespace shardfit {
namespace {

constexpr Activity kMeasuring{Phase::kUpdate, "gradient norm"};

// Large enough for a collective to reach its link's rate.
int64_t most_group_elements(at::Device device) { return int64_t{device.is_cpu() ? 4 : 32} << 20; }

Placement placement_of(const ModuleState::Settings& settings, int ranks) {
  Placement placement;
  placement.ranks = ranks;
  placement.stage = settings.stage;
  placement.compute = placement.frozen = settings.compute;
  return placement;
}

std::vector<std::string_view> array_names(StateKind kind) {
  if (kind == StateKind::kMasters) return {"masters", "replica"};
  if (kind == StateKind::kMoments) return {"first_moments", "second_moments"};
  return {kind == StateKind::kFrozen ? "frozen" : "gradients"};
}

// Writes a group that holds nothing yet, or adds to it.
void deposit_in(const Tensor& flat, bool blank, const std::vector<SegmentPart>& parts,
                const std::function<const Tensor&(int)>& gradient_of, double factor) {
  int64_t written = 0;
  for (const SegmentPart& part : parts) {
    const Tensor& gradient = gradient_of(part.parameter);
    if (!gradient.defined()) continue;
    const Tensor source = gradient.narrow(0, part.first, part.place.size());
    Tensor target = slice(flat, part.place);
    if (!blank) {
      target.add_(source, factor);
      continue;
    }
    if (written < part.place.begin) slice(flat, {written, part.place.begin}).zero_();
    written = part.place.end;
    target.copy_(source);
    if (factor != 1) target.mul_(factor);
  }
  if (blank && written < flat.numel()) slice(flat, {written, flat.numel()}).zero_();
}

}  // namespace

ModuleState::ModuleState(Session& session, std::vector<Bundle> bundles, const Settings& settings)
    : session_(session),
      settings_(settings),
      layout_(std::move(bundles), session.collectives().size(), most_group_elements(session.device())),
      trained_sharding_(layout_.trained.groups, placement_of(settings, session.collectives().size()),
                        session.collectives().rank()),
      frozen_sharding_(layout_.frozen.groups, frozen_placement(placement()), session.collectives().rank()),
      teams_(session.collectives(), placement().shards()),
      transfers_(session.backend(), {{"staging", Tier::kHost, staging()}}, {}),
      mover_(session.streams(), transfers_.buffer("staging", at::kByte, Tier::kHost), kStagingSlots),
      device_squares_(at::zeros({1}, at::device(session.device()).dtype(at::kDouble))),
      host_squares_(at::zeros({1}, at::kDouble)),
      has_gradient_(layout_.trained.groups.size()) {}

Bytes ModuleState::staging() const {
  const int64_t group = std::max({layout_.trained.largest, layout_.frozen.largest, kBlockElements});
  return std::min(session_.device().is_cpu() ? mib(2) : mib(16), kFloatSize * group) * kStagingSlots;
}

int64_t ModuleState::elements(StateKind kind) const {
  const int64_t trained = layout_.trained.elements;
  if (kind == StateKind::kMasters) return placement().master_elements(trained);
  if (kind == StateKind::kFrozen) return placement().frozen_elements(layout_.frozen.elements);
  return kind == StateKind::kGradients ? placement().gradient_elements(trained) : placement().moment_elements(trained);
}

std::vector<BufferRequest> ModuleState::buffers(StateKind kind, const Spread& spread) const {
  std::vector<BufferRequest> requests;
  const auto add = [&requests](std::string_view name, Tier tier, Bytes size) {
    if (size.count > 0) requests.push_back({name, tier, size});
  };
  const Bytes element = kind == StateKind::kFrozen ? size_of(settings_.compute) : kFloatSize;
  for (const std::string_view name : array_names(kind)) {
    if (name == "replica") {
      add(name, Tier::kDevice, size_of(settings_.compute) * placement().replica_elements(layout_.trained.elements));
      continue;
    }
    add(name, Tier::kDevice, element * spread.device);
    add(name, Tier::kHost, element * spread.host);
    add(name, Tier::kDisk, element * spread.disk);
  }

  const int64_t group = layout_.trained.largest;
  const int ranks = placement().ranks;
  if (kind == StateKind::kGradients) {
    if (reduces_at_once() || spread.offloaded()) add("gradient_ring", Tier::kDevice, kFloatSize * group * kRingSlots);
    if (session_.device().is_cpu() && ranks > 1) add("received_shard", Tier::kDevice, kFloatSize * (group / ranks));
  }
  // Copies of the same state stay identical only if no rank's host updates what another's GPU does.
  if (kind == StateKind::kMoments && session_.device().is_cuda() && placement().shards() < ranks) {
    add("update_ring", Tier::kDevice, kFloatSize * (4 * mover_.loan_elements()) * kUpdateSlots);
  }
  return requests;
}

RankContext ModuleState::context(StateKind kind) {
  SHARDFIT_ASSERT(memory(kind));
  return {
      sharding(kind != StateKind::kFrozen), *memory(kind), session_.streams(), mover_, session_.collectives(), teams_};
}

Weights& ModuleState::weights(bool trained) {
  std::optional<Weights>& weights = trained ? trained_ : frozen_;
  if (!weights) throw std::logic_error("the weights have no place yet. This is a bug in shardfit.");
  return *weights;
}

Gradients& ModuleState::gradients() {
  if (!gradients_) throw std::logic_error("the gradients have no place yet. This is a bug in shardfit.");
  return *gradients_;
}

Optimizer& ModuleState::optimizer() {
  if (optimizer_) return *optimizer_;
  return optimizer_.emplace(context(StateKind::kMoments), weights(true), gradients(), Optimizer::Settings{});
}

void ModuleState::copy(const TieredArray& to, const TieredArray& from) {
  for (const Range chunk : chunks_of({0, from.size()}, mover_.loan_elements())) {
    const Mover::Loan source = mover_.borrow(from, chunk, Mover::Access::kRead, {});
    const Mover::Loan target = mover_.borrow(to, chunk, Mover::Access::kWrite, {});
    const Event copied = session_.streams().host.run(
        source.ready + target.ready, [into = target.tensor, values = source.tensor] { into.copy_(values); });
    mover_.give_back(source, copied);
    mover_.give_back(target, copied);
  }
  session_.finish_work();
}

void ModuleState::place(StateKind kind, const Spread& spread, Tier parking) {
  SHARDFIT_ASSERT(spread.total() == elements(kind) && !finished_);
  session_.finish_work();
  const auto array = [this](const Memory& in, std::string_view name) {
    return in.array(name, name == "replica" || name == "frozen" ? settings_.compute : DType::kFloat32);
  };

  std::unique_ptr<Memory> parked;
  if (memory(kind) && (kind != StateKind::kGradients || std::ranges::count(has_gradient_, true) > 0)) {
    std::vector<BufferRequest> requests;
    for (const std::string_view name : array_names(kind)) {
      const TieredArray old = array(*memory(kind), name);
      requests.push_back({name, parking, Bytes{static_cast<int64_t>(at::elementSize(old.type()))} * old.size()});
    }
    parked = std::make_unique<Memory>(session_.backend(), requests, settings_.offload_folder);
    for (const std::string_view name : array_names(kind)) copy(array(*parked, name), array(*memory(kind), name));
  }

  optimizer_.reset();
  if (kind == StateKind::kMasters) trained_.reset();
  if (kind == StateKind::kFrozen) frozen_.reset();
  if (kind == StateKind::kGradients) gradients_.reset();
  memory(kind).reset();
  memory(kind) = std::make_unique<Memory>(session_.backend(), buffers(kind, spread), settings_.offload_folder);
  for (const std::string_view name : array_names(kind)) {
    if (parked) copy(array(*memory(kind), name), array(*parked, name));
  }
  attach(kind);
}

void ModuleState::attach(StateKind kind) {
  if (kind == StateKind::kMasters) trained_.emplace(Weights::trained(context(kind)));
  if (kind == StateKind::kFrozen) frozen_.emplace(Weights::frozen(context(kind)));
  if (kind != StateKind::kGradients) return;
  Gradients& placed = gradients_.emplace(context(kind), device_squares_, host_squares_, /*seed=*/0);
  for (int group = 0; group < std::ssize(has_gradient_); ++group) {
    if (has_gradient_[group]) placed.continue_sum(group);
  }
}

void ModuleState::add_gradients(const Bundle& bundle, const std::vector<Tensor>& values, double factor) {
  SHARDFIT_ASSERT(bundle.trained && values.size() == bundle.parameters.size() && !finished_);
  if (reduces_at_once()) session_.announce("reduces the gradients of " + bundle.name);
  const auto gradient_of = [&](int parameter) -> const Tensor& { return values[parameter - bundle.first_parameter]; };
  for (int group = bundle.first_group; group < bundle.end_group; ++group) {
    const Gradients::Open open = gradients().open(group);
    session_.streams().order_after(open.lease.ready + updated_);
    deposit_in(open.lease.tensor, open.blank, parts_within(layout_.trained, group, {0, open.lease.tensor.numel()}),
               gradient_of, factor);
    gradients().close(group, session_.callers_work(), /*last=*/false);
    has_gradient_[group] = true;
  }
}

void ModuleState::add_squares_of(int group, const Event& after) {
  const TieredArray& stored = gradients().stored();
  const Range owned = gradients().owned_range(group);
  if (const Range resident = overlap(owned, stored.range_of(Tier::kDevice)); resident.size() > 0) {
    session_.streams().compute.run(kMeasuring, after, [this, values = stored.view(Tier::kDevice, resident)] {
      ops::add_squares(device_squares_, values);
    });
  }
  const Range offloaded = overlap(owned, {stored.range_of(Tier::kHost).begin, stored.size()});
  for (const Range chunk : chunks_of(offloaded, mover_.loan_elements())) {
    const Mover::Loan loan = mover_.borrow(stored, chunk, Mover::Access::kRead, after);
    mover_.give_back(loan, session_.streams().host.run(kMeasuring, loan.ready, [this, values = loan.tensor] {
      ops::add_squares(host_squares_, values);
    }));
  }
}

// Which backward is a step's last shows only when the script asks for the update. So no sum is closed as the last, and
// where all of them are reduced already, the norm takes a pass of its own.
double ModuleState::finish_gradients(bool is_averaged) {
  SHARDFIT_ASSERT(!finished_);
  finished_ = true;
  device_squares_.zero_();
  host_squares_.zero_();
  const Event added = session_.callers_work() + session_.streams().everything();
  if (is_averaged || reduces_at_once() || placement().ranks == 1) {
    for (int group = 0; group < std::ssize(has_gradient_); ++group) {
      if (has_gradient_[group]) add_squares_of(group, added);
    }
  } else {
    session_.announce("reduces the step's gradients");
    gradients().finish_step();
    has_gradient_.assign(has_gradient_.size(), true);
  }
  session_.finish_work();
  session_.streams().timeline.settle();
  // In stage 0 every rank has all of it.
  const bool counts = session_.collectives().rank() < placement().shards();
  return counts ? device_squares_.item<double>() + host_squares_.item<double>() : 0;
}

void ModuleState::average_gradients() {
  SHARDFIT_ASSERT(placement().stage == 0);
  if (placement().ranks == 1) return;
  finish_gradients(/*is_averaged=*/false);
  const double share = 1.0 / placement().ranks;
  const TieredArray& stored = gradients().stored();
  stored.view(Tier::kDevice, stored.range_of(Tier::kDevice)).mul_(share);
  gradients().start_step(0);
  for (int group = 0; group < std::ssize(has_gradient_); ++group) {
    gradients().continue_sum(group);
    const Range whole = trained_sharding_.whole(group);
    const Range offloaded = overlap(whole, {stored.range_of(Tier::kHost).begin, stored.size()});
    if (offloaded.size() == 0) continue;
    visit(ArrayName::kGradients, group, offloaded.shifted(-whole.begin), Mover::Access::kReadWrite,
          [share](Range /*chunk*/, const Tensor& values) { values.mul_(share); });
  }
  finished_ = false;
}

std::vector<Tensor> ModuleState::gradient_views() {
  const TieredArray& stored = gradients().stored();
  std::vector<Tensor> views;
  if (!stored.holds(Tier::kDevice, {0, stored.size()})) return views;
  for (const Bundle& bundle : layout_.bundles) {
    if (!bundle.trained) continue;
    const int64_t start = trained_sharding_.whole(bundle.first_group).begin;
    for (const Bundle::Parameter& parameter : bundle.parameters) {
      views.push_back(stored.view(Tier::kDevice, Range{0, parameter.elements}.shifted(start + parameter.offset)));
    }
  }
  return views;
}

void ModuleState::forget_gradients() {
  updated_ = session_.streams().everything();
  if (gradients_) gradients_->start_step(0);
  has_gradient_.assign(has_gradient_.size(), false);
  finished_ = false;
}

void ModuleState::update(const std::vector<ops::AdamStep>& steps) {
  SHARDFIT_ASSERT(finished_);
  std::vector<std::vector<ops::AdamStep>> of_segments;
  for (const std::vector<int>& parameters : layout_.trained.parameters) {
    std::vector<ops::AdamStep>& of_group = of_segments.emplace_back();
    for (const int parameter : parameters) of_group.push_back(steps.at(parameter));
  }
  optimizer().update(of_segments);
}

ModuleState::Located ModuleState::locate(ArrayName name, int group) {
  if (name == ArrayName::kGradients) return {gradients().stored(), gradients().owned_range(group)};
  if (name == ArrayName::kMasters || name == ArrayName::kFrozen) {
    const Weights& of = weights(name == ArrayName::kMasters);
    return {of.masters(), of.owned_masters(group)};
  }
  return {name == ArrayName::kFirstMoments ? optimizer().first_moments() : optimizer().second_moments(),
          trained_sharding_.owned_in(/*whole_groups=*/false, group)};
}

// A task's tensor is never one that Python has seen: letting go of that takes the interpreter's lock.
Tensor ModuleState::share(ArrayName name, int group) {
  const Located located = locate(name, group);
  const Tensor values = at::empty({located.owned.size()}, at::device(session_.device()).dtype(located.array.type()));
  session_.finish_work();
  session_.streams().synchronize(mover_.fetch(values, located.array, located.owned, {}));
  return values.alias();
}

void ModuleState::set_share(ArrayName name, int group, const Tensor& values) {
  const Located located = locate(name, group);
  SHARDFIT_ASSERT(values.numel() == located.owned.size() && values.scalar_type() == located.array.type());
  session_.finish_work();
  session_.streams().synchronize(mover_.store(located.array, located.owned, values.alias(), {}));
}

Tensor ModuleState::whole(ArrayName name, int group) {
  const Sharding& of = sharding(name != ArrayName::kFrozen);
  const Located located = locate(name, group);
  const Tensor values =
      at::zeros({of.groups()[group].elements}, at::device(session_.device()).dtype(located.array.type()));
  const bool unreduced = name == ArrayName::kGradients && !reduces_at_once() && !finished_;
  const Tensor scratch = unreduced ? session_.collectives().shard(values, 0).clone() : Tensor();
  session_.finish_work();

  Event ready;
  if (name != ArrayName::kGradients || has_gradient_[group]) {
    ready = unreduced ? mover_.fetch(values, located.array, of.whole(group), {})
                      : mover_.fetch(slice(values, of.owned(group)), located.array, located.owned, {});
  }
  if (unreduced || of.placement().shards() > 1) {
    session_.announce("reads all of " + of.groups()[group].segments.front().name);
    ready = session_.streams().exchange.run(ready, [&ranks = session_.collectives(), values, scratch] {
      scratch.defined() ? ranks.all_reduce(values, scratch) : ranks.all_gather(values);
    });
  }
  session_.streams().synchronize(ready);
  return values.alias();
}

void ModuleState::visit(ArrayName name, int group, Range range, Mover::Access access,
                        const std::function<void(Range chunk, const Tensor& values)>& action) {
  const Located located = locate(name, group);
  const int64_t shift = located.owned.begin - sharding(name != ArrayName::kFrozen).owned(group).begin;
  session_.finish_work();
  for (const Range chunk : chunks_of(range, mover_.loan_elements())) {
    const Mover::Loan loan = mover_.borrow(located.array, chunk.shifted(shift), access, {});
    session_.streams().synchronize(loan.ready);
    try {
      action(chunk, loan.tensor);
    } catch (...) {
      mover_.give_back(loan, {});  // A script may go on after a checkpoint that failed.
      throw;
    }
    mover_.give_back(loan, {});
  }
}

void ModuleState::publish(const Bundle& bundle) {
  session_.finish_work();
  if (bundle.trained && placement().stage < 3 && placement().shards() > 1) {
    session_.announce("has new weights for " + bundle.name);
  }
  for (int group = bundle.first_group; group < bundle.end_group; ++group) weights(bundle.trained).publish(group, {});
}

}  // namespace shardfit
