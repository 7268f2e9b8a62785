#include "device/stream.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "base/text.h"
#include "device/tier_check.h"

namespace shardfit {
namespace {

constexpr Activity kCopy{Phase::kWaitingForCopies, "copy"};
// On a CPU the casts and sums next to collectives are bound by memory, and share the cores with the matrix products.
constexpr int kCoresPerExchangeThread = 4;

Stream::Options options(const char* name, Tier tier, int threads, Activity activity, bool urgent = false) {
  Stream::Options result{name, tier, threads, activity, std::nullopt, urgent};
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

Stream::Stream(Backend& backend, Failure& failure, Timeline& timeline, const Options& options)
    : backend_(backend),
      failure_(failure),
      timeline_(timeline),
      lane_(timeline.add_lane(options.name)),
      activity_(options.activity),
      thread_([this, options] { work(options); }) {}

Stream::~Stream() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

Event Stream::run(Activity activity, Event after, std::function<void()> task) {
  auto done = std::make_shared<Event::Mark>();
  done->stream = this;
  done->sequence = ++submitted_;
  last_.marks_ = {done};
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back({std::move(after), std::move(task), std::move(done), {lane_, activity, timeline_.step()}});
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
  const bool device_queue = options.tier == Tier::kDevice;
  Timeline::Issued issued{task.span};
  if (device_queue) issued.started = backend_.mark(/*timed=*/true);
  issued.span.start = Timeline::now();
  task.body();
  issued.span.end = Timeline::now();
  if (device_queue) issued.ended = task.done->on_device = backend_.mark(/*timed=*/true);
  timeline_.record(std::move(issued));
}

void Stream::work(const Options& options) {
  pthread_setname_np(pthread_self(), options.name);
  const bool device_queue = options.tier == Tier::kDevice;
  set_thread_tier(options.tier);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;  // Its bookkeeping would add to every view and every launch.
  // ATen sets a thread's count on first use, which would undo ours. It notes that in an inline function, of which this
  // module has one copy and libtorch another.
  at::internal::lazy_init_num_threads();
  at::get_num_threads();
  omp_set_num_threads(options.threads);
  unless_failed([&] {
    backend_.attach_thread(device_queue);
    if (options.urgent) backend_.prioritize_queue();
  });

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
    : timeline(backend),
      compute(backend, failure_, timeline, options("compute", Tier::kDevice, threads, {Phase::kForward, "forward"})),
      exchange(backend, failure_, timeline,
               options("exchange", Tier::kDevice, std::max(threads / kCoresPerExchangeThread, 1),
                       {Phase::kWaitingForRanks, "collective"}, /*urgent=*/true)),
      upload(backend, failure_, timeline, options("upload", Tier::kDevice, 1, kCopy)),
      download(backend, failure_, timeline, options("download", Tier::kDevice, 1, kCopy)),
      host(backend, failure_, timeline, options("host", Tier::kHost, threads, {Phase::kUpdate, "host arithmetic"})),
      cast(backend, failure_, timeline, options("cast", Tier::kHost, threads, kCopy)),
      disk_read(backend, failure_, timeline, options("disk read", Tier::kHost, 1, kCopy)),
      disk_write(backend, failure_, timeline, options("disk write", Tier::kHost, 1, kCopy)) {}

void Streams::synchronize(const Event& event) const {
  event.wait(/*on_device_queue=*/false);
  if (const std::exception_ptr error = failure_.get()) std::rethrow_exception(error);
  timeline.trim();
}

void Streams::order_after(const Event& event) const {
  event.wait(/*on_device_queue=*/true);
  if (const std::exception_ptr error = failure_.get()) std::rethrow_exception(error);
}

Event Streams::everything() const {
  return compute.last() + exchange.last() + upload.last() + download.last() + host.last() + cast.last() +
         disk_read.last() + disk_write.last();
}

}  // namespace shardfit
