#include "dataset/image_loader.h"

#include <fmt/core.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <list>
#include <thread>

#include "base/error.h"
#include "dataset/stored_images.h"

namespace shardfit {
namespace {

constexpr Bytes kMostDecodedAhead = mib(64);  // The images of some 28,000 tokens.
constexpr int64_t kMostDecoders = 4;

// One decoder is taken to read 40 million pixels a second, and a GPU to train on 20,000 tokens.
constexpr int64_t kPixelsPerToken = 2000;

// What a decoder holds at most for the image. A resize goes first across and then down; the result is copied twice on
// its way out of Python, and arrives once.
Bytes memory_to_decode(const ImageRecord& image) {
  int64_t most = 0;  // Pixels.
  ImageResize size{image.facts.width, image.facts.height};
  for (const ImageResize& step : image.steps()) {
    const int64_t own = &step == &image.steps().front() ? 0 : size.area();
    most = std::max(most, own + int64_t{step.width} * size.height + step.area());
    size = step;
  }
  return std::max(image.facts.decoding + Bytes{4} * most, Bytes{4} * size.area() + image.rgb_size() * 3);
}

}  // namespace

void plan_decoding(Dataset& dataset) {
  std::vector<Bytes> costliest;  // In falling order.
  Bytes largest;
  Bytes all;
  int64_t pixels = 0;
  int64_t tokens = 0;
  for (const TokenRows* rows : {&dataset.train, &dataset.evaluation}) {
    for (int64_t row = 0; row < rows->count(); ++row) {
      tokens += rows->sizes()[row].tokens;
      for (const StoredImage& image : rows->stored_images(row)) {
        const ImageRecord& record = image.record;
        pixels += int64_t{record.facts.width} * record.facts.height;
        largest = std::max(largest, record.rgb_size());
        all += record.rgb_size();
        const Bytes cost = memory_to_decode(record);
        costliest.insert(std::ranges::upper_bound(costliest, cost, std::greater<>()), cost);
        if (std::ssize(costliest) > kMostDecoders) costliest.pop_back();
      }
    }
  }
  if (costliest.empty()) return;
  costliest.resize(std::min(ceil_div(pixels, tokens * kPixelsPerToken), std::ssize(costliest)));
  dataset.decoders = static_cast<int>(costliest.size());
  dataset.decoded_ahead = std::max(largest, std::min(all, kMostDecodedAhead));
  dataset.decoding = dataset.decoded_ahead;
  for (const Bytes cost : costliest) dataset.decoding += kImageProcessMemory + cost;
}

class ImageLoader::Queue {
 public:
  Queue(int decoders, Bytes room) : room_(room) {
    threads_.reserve(decoders);
    for (int each = 0; each < decoders; ++each) threads_.emplace_back([this] { work(); });
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

  void expect(std::span<const StoredImage> images) {
    const std::scoped_lock lock(mutex_);
    for (const StoredImage& image : images) entries_.push_back({.image = &image});
    changed_.notify_all();
  }

  void forget() {
    std::unique_lock lock(mutex_);
    entries_.remove_if([](const Entry& entry) { return entry.state == State::kWaiting; });
    changed_.wait(lock, [this] { return std::ranges::count(entries_, State::kDecoding, &Entry::state) == 0; });
    for (const Entry& entry : entries_) room_ += entry.held;
    entries_.clear();
  }

  // Returns the first failure's message, or "".
  std::string take(std::span<const StoredImage> images, std::span<std::uint8_t> rgb) {
    std::unique_lock lock(mutex_);
    std::vector<std::list<Entry>::iterator> wanted;
    wanted.reserve(images.size());
    for (const StoredImage& image : images) {
      auto entry = std::ranges::find(entries_, &image, &Entry::image);
      if (entry == entries_.end()) entry = entries_.insert(entries_.begin(), {.image = &image});
      SHARDFIT_ASSERT(std::ssize(rgb) >= image.record.rgb_size().count);
      entry->into = rgb.data();
      rgb = rgb.subspan(image.record.rgb_size().count);
      wanted.push_back(entry);
    }
    changed_.notify_all();
    std::string failure;
    for (const auto& entry : wanted) {
      changed_.wait(lock, [&entry] { return entry->state == State::kDone; });
      std::memcpy(entry->into, entry->pixels.data(), entry->pixels.size());
      if (failure.empty()) failure = entry->failure;
      room_ += entry->held;
      entries_.erase(entry);
      changed_.notify_all();
    }
    return failure;
  }

 private:
  enum class State { kWaiting, kDecoding, kDone };

  struct Entry {
    const StoredImage* image = nullptr;
    State state = State::kWaiting;
    std::uint8_t* into = nullptr;  // Set once it is asked for. It then needs no room, and goes before the others.
    Bytes held;                    // Of the room.
    std::string pixels;            // Empty if they went straight there.
    std::string failure;
  };

  // Null if there is none, or no room for it.
  Entry* next() {
    Entry* first = nullptr;
    for (Entry& entry : entries_) {
      if (entry.state != State::kWaiting) continue;
      if (entry.into != nullptr) return &entry;
      if (first == nullptr) first = &entry;
    }
    return first != nullptr && first->image->record.rgb_size() <= room_ ? first : nullptr;
  }

  void work() {
    std::string broken;
    try {
      reader_.start();
    } catch (const std::exception& error) {
      broken = error.what();
    }
    std::unique_lock lock(mutex_);
    for (;;) {
      Entry* entry = nullptr;
      changed_.wait(lock, [&] { return is_closed_ || (entry = next()) != nullptr; });
      if (is_closed_) return;
      const StoredImage& image = *entry->image;
      std::uint8_t* into = entry->into;
      entry->state = State::kDecoding;
      entry->held = into == nullptr ? image.record.rgb_size() : Bytes{};
      room_ -= entry->held;
      lock.unlock();

      std::string pixels;
      std::string failure = broken;
      try {
        if (failure.empty()) pixels = decode(image, into);
      } catch (const std::exception& error) {
        failure = error.what();
      }
      lock.lock();
      entry->pixels = std::move(pixels);
      entry->failure = std::move(failure);
      entry->state = State::kDone;
      changed_.notify_all();
    }
  }

  // Returns the pixels, unless there is a place for them.
  std::string decode(const StoredImage& image, std::uint8_t* into) const {
    std::string pixels = reader_.pixels(image.source(), image.record.facts, image.record.steps());
    SHARDFIT_ASSERT(std::ssize(pixels) == image.record.rgb_size().count);
    if (into == nullptr) return pixels;
    std::copy_n(reinterpret_cast<const std::uint8_t*>(pixels.data()), pixels.size(), into);
    return "";
  }

  ImageReader reader_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> entries_;  // Only its decoder touches one that is being decoded, but for `into`.
  Bytes room_;
  bool is_closed_ = false;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

ImageLoader::ImageLoader(const Dataset& dataset, const DataSettings& /*settings*/)
    : queue_(dataset.decoders > 0 ? std::make_unique<Queue>(dataset.decoders, dataset.decoded_ahead) : nullptr) {}

ImageLoader::~ImageLoader() = default;

void ImageLoader::expect(const TokenRows& rows, int64_t row) {
  if (queue_) queue_->expect(rows.stored_images(row));
}

void ImageLoader::forget() {
  if (queue_) queue_->forget();
}

void ImageLoader::take(const TokenRows& rows, int64_t row, std::span<std::uint8_t> rgb) {
  const std::span<const StoredImage> images = rows.stored_images(row);
  if (images.empty()) return;
  SHARDFIT_ASSERT(queue_ != nullptr);
  const std::string failure = queue_->take(images, rgb);
  if (!failure.empty()) throw RunError(fmt::format("{}: {}", rows.origin(row), failure));
}

}  // namespace shardfit
