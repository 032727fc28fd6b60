#include "base/support/fork.hpp"

#include <pthread.h>

#include "base/support/cancellation.hpp"
#include "base/support/error.hpp"

namespace bitlathe {
namespace {

unsigned fork_count = 0;  // it changes only while the process has one thread
const int counts_forks = pthread_atfork(nullptr, nullptr, [] { ++fork_count; });

}  // namespace

Process::Process() : forks_(fork_count) {}
bool Process::is_current() const { return forks_ == fork_count; }

Error fork_error(std::string_view driver) {
  return system_error(
      "{} was in use before this process was forked, and does not work in the child; start processes with spawn or "
      "forkserver",
      driver);
}

// What it guards is destroyed next, so that must be whole too.
ForkSafeMutex::~ForkSafeMutex() {
  const std::unique_ptr<State> state(state_);
  if (!std::unique_lock(state->mutex, std::try_to_lock)) start_over_();
}

void ForkSafeMutex::lock() {
  if (State* inherited = state_; !inherited->process.is_current()) {
    auto fresh = std::make_unique<State>();
    fresh->mutex.lock();
    if (state_.compare_exchange_strong(inherited, fresh.get())) {
      static_cast<void>(fresh.release());  // NOLINT(bugprone-unused-return-value): state_ has it now
      if (!inherited->mutex.try_lock()) start_over_();
      return;  // the inherited one stays, as another thread may still be looking at it
    }
    fresh->mutex.unlock();
  }
  // By the system's clock, as ThreadSanitizer does not see a lock that is timed by the steady one.
  while (!state_.load()->mutex.try_lock_until(std::chrono::system_clock::now() + Cancellation::interval))
    check_cancelled();
}

}  // namespace bitlathe
