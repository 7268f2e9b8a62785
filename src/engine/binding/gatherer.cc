#include "binding/gatherer.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace shardfit {

Gatherer::Gatherer(ModuleState& state) : state_(state), type_(state.sharding(true).placement().compute) {
  const at::Device device = state.session().device();
  for (const Bundle& bundle : state.layout().bundles) {
    Shelf& shelf = shelves_[{bundle.trained, std::bit_width(static_cast<std::uint64_t>(bundle.elements))}];
    shelf.elements = std::max(shelf.elements, bundle.elements);
    ++shelf.bundles;
    members_.push_back({&shelf});
    for (const Bundle::Parameter& parameter : bundle.parameters) {
      const at::Storage storage(at::Storage::use_byte_size_t(), (size_of(type_) * parameter.elements).count,
                                at::DataPtr(nullptr, device));
      parameters_.push_back(
          at::empty({0}, at::device(device).dtype(scalar_type(type_))).set_(storage, 0, {parameter.elements}));
    }
  }
}

Bytes Gatherer::planned_memory() const {
  Bytes size;
  if (state_.sharding(true).placement().stage < 3) return size;
  for (const auto& [key, shelf] : shelves_)
    size += size_of(type_) * shelf.elements * std::min(shelf.bundles, kRingSlots);
  return size;
}

// The storage keeps the memory alive, so a model outlives its engine.
void Gatherer::point_at(int bundle, const Tensor& whole) {
  const at::Device device = state_.session().device();
  auto tensor = parameters_.begin() + described(bundle).first_parameter;
  for (const Bundle::Parameter& parameter : described(bundle).parameters) {
    at::StorageImpl& storage = *(tensor++)->storage().unsafeGetStorageImpl();
    if (!whole.defined()) {
      storage.set_data_ptr_noswap({nullptr, device});
      storage.set_nbytes(0);
      continue;
    }
    void* start = static_cast<char*>(whole.data_ptr()) + (size_of(type_) * parameter.offset).count;
    storage.set_data_ptr_noswap(
        {start, new Tensor(whole), [](void* owner) { delete static_cast<Tensor*>(owner); }, device});
    storage.set_nbytes((size_of(type_) * parameter.elements).count);
  }
}

// Its groups lie side by side, so the first one's tensor gives the address of all.
std::optional<Lease> Gatherer::resident(int bundle) {
  const Bundle& of = described(bundle);
  Lease whole;
  for (int group = of.first_group; group < of.end_group; ++group) {
    const std::optional<Lease> part = state_.weights(of.trained).resident(group);
    if (!part) return std::nullopt;
    if (group == of.first_group) whole.tensor = part->tensor;
    whole.ready += part->ready;
  }
  return whole;
}

bool Gatherer::is_free(const Buffer& buffer) const {
  return buffer.bundle < 0 || !(buffer.awaited || members_[buffer.bundle].held);
}

void Gatherer::vacate(Buffer& buffer) {
  if (buffer.bundle >= 0) members_[buffer.bundle].buffer = nullptr;
  buffer.bundle = -1;
  buffer.awaited = false;
}

void Gatherer::fill(Buffer& buffer) {
  const Bundle& bundle = described(buffer.bundle);
  const Sharding& sharding = state_.sharding(bundle.trained);
  state_.session().announce("gathers " + bundle.name);
  const Event free = buffer.ready;
  for (int group = bundle.first_group; group < bundle.end_group; ++group) {
    const Range place = sharding.whole(group).shifted(-sharding.whole(bundle.first_group).begin);
    buffer.ready += state_.weights(bundle.trained).gather(group, slice(buffer.values, place), free);
  }
}

Gatherer::Buffer& Gatherer::gathered(int bundle) {
  Member& member = members_[bundle];
  std::list<Buffer>& buffers = member.shelf->buffers;
  auto found = std::ranges::find_if(buffers, [&](const Buffer& buffer) {
    return member.buffer != nullptr ? &buffer == member.buffer : is_free(buffer);
  });
  if (found == buffers.end()) {
    const Tensor bytes = state_.session().backend().allocate(Tier::kDevice, size_of(type_) * member.shelf->elements);
    found = buffers.insert(buffers.end(), {bytes.view(scalar_type(type_)), {}});
  }
  buffers.splice(buffers.end(), buffers, found);
  if (member.buffer == nullptr) {
    vacate(*found);
    found->bundle = bundle;
    member.buffer = &*found;
    fill(*found);
  }
  return *found;
}

void Gatherer::hold(int bundle) {
  Lease whole;
  if (const std::optional<Lease> in_place = resident(bundle)) {
    if (members_[bundle].buffer != nullptr) vacate(*members_[bundle].buffer);
    whole = *in_place;
  } else {
    Buffer& buffer = gathered(bundle);
    buffer.awaited = false;
    whole = {buffer.values, buffer.ready};
  }
  members_[bundle].held = true;
  state_.session().streams().order_after(whole.ready);
  point_at(bundle, whole.tensor);
}

void Gatherer::release(int bundle) {
  Member& member = members_[bundle];
  SHARDFIT_ASSERT(member.held);
  member.held = false;
  point_at(bundle, {});
  Buffer* const buffer = member.buffer;
  if (buffer == nullptr) return;
  buffer->ready += state_.session().callers_work();

  std::list<Buffer>& buffers = member.shelf->buffers;
  if (std::ranges::count_if(buffers, [this](const Buffer& other) { return is_free(other); }) <= kRingSlots + 1) return;
  state_.session().streams().order_after(buffer->ready);  // torch hands the memory to the caller's stream next.
  vacate(*buffer);
  buffers.remove_if([buffer](const Buffer& other) { return &other == buffer; });
}

void Gatherer::prefetch(const std::vector<int64_t>& bundles) {
  for (auto& [key, shelf] : shelves_) {
    for (Buffer& buffer : shelf.buffers) buffer.awaited = std::ranges::count(bundles, buffer.bundle) > 0;
  }
  for (const int64_t bundle : bundles) {
    const int index = static_cast<int>(bundle);
    if (!resident(index)) gathered(index).awaited = true;
  }
}

void Gatherer::refresh(int bundle) {
  const Member& member = members_[bundle];
  if (member.buffer != nullptr && member.held) {
    member.buffer->ready += state_.session().callers_work();
    fill(*member.buffer);
  } else if (member.buffer != nullptr) {
    vacate(*member.buffer);
  }
  if (member.held) hold(bundle);
}

void Gatherer::let_go_of_weights() {
  for (int bundle = 0; bundle < std::ssize(members_); ++bundle) {
    if (members_[bundle].held && members_[bundle].buffer == nullptr) point_at(bundle, {});
  }
}

void Gatherer::find_weights() {
  for (int bundle = 0; bundle < std::ssize(members_); ++bundle) {
    if (members_[bundle].held && members_[bundle].buffer == nullptr) hold(bundle);
  }
}

}  // namespace shardfit
