// A forked child has only the thread that forked. What the others were doing stays half done.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "bitlathe/error.hpp"

namespace bitlathe {

// The process that made it.
class Process {
 public:
  Process();
  [[nodiscard]] bool is_current() const;

 private:
  unsigned forks_;
};

// For a driver that does not survive one.
Error fork_error(std::string_view driver);

// A lock that may be held for long. The wait for it can be cancelled. A child that was forked while another thread held
// it gets it all the same, after `start_over` has replaced what it guards. Declare it after that.
class ForkSafeMutex {
 public:
  explicit ForkSafeMutex(std::function<void()> start_over) : start_over_(std::move(start_over)) {}
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
  ~ForkSafeMutex();

  void lock();
  void unlock() { state_.load()->mutex.unlock(); }

 private:
  struct State {
    Process process;
    std::timed_mutex mutex;
  };

  std::function<void()> start_over_;
  std::atomic<State*> state_ = new State;
};

// For `start_over`: makes each anew and leaks the old value, which may be in no state to be destroyed.
template <typename... Values>
void abandon(Values&... values) {
  (std::construct_at(&values), ...);
}

}  // namespace bitlathe
