// How a long call hears Ctrl-C. Its caller opens a scope with a question, and its loops call `check_cancelled`.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace bitlathe {

// It is no std::exception, so code that survives a failure lets it pass.
struct Cancelled {};

class Cancellation {
 public:
  static constexpr std::chrono::milliseconds interval{50};

  // Only this thread calls `is_wanted`, at most once in each interval, and never in the first.
  explicit Cancellation(bool (*is_wanted)());
  Cancellation(const Cancellation&) = delete;
  Cancellation& operator=(const Cancellation&) = delete;
  ~Cancellation();

  // The calling thread's, or null.
  static Cancellation* current();

  // While one lives, its thread works for another, and stops when that has been cancelled.
  class Worker {
   public:
    explicit Worker(Cancellation* shared);
    Worker(const Worker&) = delete;
    Worker& operator=(const Worker&) = delete;
    ~Worker();

   private:
    Cancellation* outer_;
  };

  bool poll();

 private:
  bool (*is_wanted_)();
  Cancellation* outer_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::chrono::nanoseconds due_;
  std::atomic<bool> cancelled_ = false;
};

// Each takes a few nanoseconds. The question may run other code, so hold no lock that a fork or a destructor waits for.
bool is_cancelled();
void check_cancelled();

void sleep_or_cancel(std::chrono::nanoseconds time);

}  // namespace bitlathe
