#include "device/stream.h"

#include <ATen/Parallel.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "base/text.h"
#include "device/tier_check.h"

namespace shardfit {
namespace {

Stream::Options options(const char* name, Tier tier, int threads, bool timed = false) {
  Stream::Options result{name, tier, threads, timed};
  if (const auto seed = environment("SHARDFIT_STREAM_JITTER")) {
    result.jitter_seed = std::hash<std::string>()(*seed + name);
  }
  return result;
}

// Half of the streams are ten times slower than the rest: a missing wait shows only if the right one falls behind.
class Jitter {
 public:
  explicit Jitter(std::uint64_t seed) : random_(seed), longest_(seed % 2 == 0 ? 200 : 2000) {}

  void delay() {
    if (random_() % 3 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random_() % longest_));
  }

 private:
  std::mt19937_64 random_;
  std::uint64_t longest_;  // Microseconds.
};

}  // namespace

Event& Event::operator+=(const Event& other) {
  for (const auto& mark : other.marks_) {
    const auto same = std::ranges::find(marks_, mark->stream, &Mark::stream);
    if (same == marks_.end()) {
      marks_.push_back(mark);
    } else if ((*same)->sequence < mark->sequence) {
      *same = mark;
    }
  }
  return *this;
}

void Event::wait(bool on_device_queue) const {
  for (const auto& mark : marks_) {
    mark->issued.wait(false);
    if (!mark->on_device) continue;
    if (on_device_queue) {
      mark->on_device->block_stream();
    } else {
      mark->on_device->block_host();
    }
  }
}

void Failure::set(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!error_) error_ = std::move(error);
}

std::exception_ptr Failure::get() const {
  const std::lock_guard lock(mutex_);
  return error_;
}

Stream::Stream(Backend& backend, Failure& failure, const Options& options)
    : backend_(backend), failure_(failure), thread_([this, options] { work(options); }) {}

Stream::~Stream() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

Event Stream::run(Event after, std::function<void()> task) {
  auto done = std::make_shared<Event::Mark>();
  done->stream = this;
  done->sequence = ++submitted_;
  last_.marks_ = {done};
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back({std::move(after), std::move(task), std::move(done)});
  }
  wake_.notify_one();
  return last_;
}

std::optional<Stream::Task> Stream::next_task() {
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [this] { return closing_ || !queue_.empty(); });
  if (queue_.empty()) return std::nullopt;
  Task task = std::move(queue_.front());
  queue_.pop_front();
  return task;
}

template <class Action>
void Stream::unless_failed(const Action& action) {
  try {
    if (!failure_.get()) action();
  } catch (...) {
    failure_.set(std::current_exception());
  }
}

void Stream::execute(const Task& task, const Options& options) {
  std::unique_ptr<DeviceMarker> started = options.timed ? backend_.mark(/*timed=*/true) : nullptr;
  const auto start = std::chrono::steady_clock::now();
  task.body();
  if (options.tier == Tier::kDevice) task.done->on_device = backend_.mark(options.timed);
  if (started) {
    unsummed_.emplace_back(std::move(started), task.done);
  } else {
    busy_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
}

double Stream::busy_seconds() {
  for (const auto& [start, end] : unsummed_) busy_seconds_ += end->on_device->seconds_since(*start);
  unsummed_.clear();
  return busy_seconds_;
}

void Stream::work(const Options& options) {
  pthread_setname_np(pthread_self(), options.name);
  const bool device_queue = options.tier == Tier::kDevice;
  set_thread_tier(options.tier);
  at::internal::lazy_init_num_threads();  // Now, or it would later undo the next line.
  omp_set_num_threads(options.threads);
  unless_failed([&] { backend_.attach_thread(device_queue); });

  Jitter jitter(options.jitter_seed.value_or(0));
  while (std::optional<Task> task = next_task()) {
    unless_failed([&] { task->after.wait(device_queue); });
    if (options.jitter_seed) jitter.delay();
    unless_failed([&] { execute(*task, options); });
    task->done->issued = true;
    task->done->issued.notify_all();
  }
}

Streams::Streams(Backend& backend, int threads)
    : compute(backend, failure_, options("compute", Tier::kDevice, threads, /*timed=*/true)),
      exchange(backend, failure_, options("exchange", Tier::kDevice, 1)),
      upload(backend, failure_, options("upload", Tier::kDevice, 1)),
      download(backend, failure_, options("download", Tier::kDevice, 1)),
      host(backend, failure_, options("host", Tier::kHost, threads)),
      disk_read(backend, failure_, options("disk read", Tier::kHost, 1)),
      disk_write(backend, failure_, options("disk write", Tier::kHost, 1)) {}

void Streams::synchronize(const Event& event) const {
  event.wait(/*on_device_queue=*/false);
  if (const std::exception_ptr error = failure_.get()) std::rethrow_exception(error);
}

Event Streams::everything() const {
  return compute.last() + exchange.last() + upload.last() + download.last() + host.last() + disk_read.last() +
         disk_write.last();
}

}  // namespace shardfit
