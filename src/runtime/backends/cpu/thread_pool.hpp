#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>

namespace bitlathe::cpu {

// BITLATHE_NUM_THREADS; else the processors that the affinity mask and the container's limit allow.
int thread_count();

// How many would run this thread's tasks: those, or as many as the host of an OpenMpGuest has.
int threads_at_hand();

// Runs task(0) ... task(count - 1) on the caller and the pool's threads, and rethrows the first failure. While the pool
// serves another caller, this one works alone. It works in a forked child too, and a cancellation stops it between
// tasks.
//
// Once `yield` is set no further task begins. Returns how many did, which are always the first ones.
std::int64_t parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task,
                          const std::atomic<bool>* yield = nullptr);

// Other work that wants the threads.
struct Interruption {
  std::function<void()> serve;  // it clears `wanted`
  std::atomic<bool> wanted = false;
  std::chrono::steady_clock::time_point due = std::chrono::steady_clock::time_point::max();  // then it is wanted anyway
};

// While one lives, its thread's `interruptible_for` serves the interruption between tasks. Null means none.
class Interruptible {
 public:
  explicit Interruptible(Interruption* interruption);
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

 private:
  Interruption* outer_;
};

void interruptible_for(std::int64_t count, const std::function<void(std::int64_t)>& task);

// Idle OpenMP threads spin for milliseconds, and a second pool would wait for their cores. So while one of these lives,
// its thread's tasks run on the process's OpenMP team, if there is one. A forked child has lost it, and keeps the pool.
class OpenMpGuest {
 public:
  explicit OpenMpGuest(int threads);  // as many as the host may use; with 0 it does nothing
  OpenMpGuest(const OpenMpGuest&) = delete;
  OpenMpGuest& operator=(const OpenMpGuest&) = delete;
  ~OpenMpGuest();

 private:
  int outer_;
};

}  // namespace bitlathe::cpu
