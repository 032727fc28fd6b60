#include "base/support/cancellation.hpp"

#include <algorithm>
#include <ctime>
#include <utility>

namespace bitlathe {
namespace {

thread_local Cancellation* innermost = nullptr;

// Good to a few milliseconds, and never a system call.
std::chrono::nanoseconds coarse_time() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

Cancellation::Cancellation(bool (*is_wanted)())
    : is_wanted_(is_wanted), outer_(std::exchange(innermost, this)), due_(coarse_time() + interval) {}
Cancellation::~Cancellation() { innermost = outer_; }

Cancellation* Cancellation::current() { return innermost; }

Cancellation::Worker::Worker(Cancellation* shared) : outer_(std::exchange(innermost, shared)) {}
Cancellation::Worker::~Worker() { innermost = outer_; }

bool Cancellation::poll() {
  if (!cancelled_ && thread_ == std::this_thread::get_id() && coarse_time() >= due_) {
    cancelled_ = is_wanted_();
    due_ = coarse_time() + interval;
  }
  return cancelled_;
}

bool is_cancelled() { return innermost != nullptr && innermost->poll(); }

void check_cancelled() {
  if (is_cancelled()) throw Cancelled();
}

void sleep_or_cancel(std::chrono::nanoseconds time) {
  for (; time.count() > 0; time -= Cancellation::interval) {
    std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(time, Cancellation::interval));
    check_cancelled();
  }
}

}  // namespace bitlathe
