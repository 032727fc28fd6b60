#include "runtime/backends/cpu/thread_pool.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <chrono>
#include <exception>
#include <fstream>
#include <sstream>
#include <system_error>
#include <thread>
#include <utility>

#include "base/support/cancellation.hpp"
#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/fork.hpp"
#include "base/support/integers.hpp"
#include "runtime/backends/cpu/cgroup.hpp"

namespace bitlathe::cpu {
namespace {

constexpr std::int64_t max_threads = 1024;

// Long enough to span the gap between a model's layers, since a sleeping thread takes tens of microseconds to wake.
constexpr std::chrono::microseconds spin_time{300};

// BITLATHE_NUM_THREADS, if it is set.
std::optional<int> threads_asked_for() {
  const std::optional<std::string> given = environment("BITLATHE_NUM_THREADS");
  if (!given) return std::nullopt;
  const std::int64_t count = parse_integer(normalized(*given)).value_or(0);
  if (count >= 1 && count <= max_threads) return static_cast<int>(count);
  throw value_error("BITLATHE_NUM_THREADS is '{}' but must be a whole number from 1 to {}", *given, max_threads);
}

int container_limit() { return std::min<int>(cgroup_limit().value_or(max_threads), max_threads); }

int allowed_processors() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : static_cast<int>(max_threads);
}

// A thread that flushes subnormal numbers, as PyTorch can be told to, would give other bits than its neighbours.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    fegetmode(&found_);
    fesetmode(FE_DFL_MODE);
  }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;
  ~StandardArithmetic() { fesetmode(&found_); }

 private:
  femode_t found_{};
};

// One turn of a wait. Now and then it lets another pool's thread have the core.
void relax(unsigned turn) {
  if (turn % 64 == 63) std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct Job {
  std::int64_t count;
  const std::function<void(std::int64_t)>* task;
  const std::atomic<bool>* yield;
  Cancellation* cancellation = Cancellation::current();
  std::atomic<std::int64_t> next = 0;
  std::atomic<int> places = 0;  // left for the members of an OpenMP team
  std::atomic<bool> failed = false;
  std::exception_ptr failure = {};

  void work() {
    const StandardArithmetic arithmetic;
    const Cancellation::Worker worker(cancellation);
    try {
      while (!failed && (yield == nullptr || !*yield)) {
        const std::int64_t index = next++;
        if (index >= count) break;
        check_cancelled();
        (*task)(index);
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

thread_local int pool_seat = 0;  // 0 for a thread that is not the pool's

// A caller waits only for the threads that joined its job, never for one that is still waking up.
class Pool {
 public:
  void run(Job& job) {
    if (busy_.exchange(true)) {
      job.work();
      return;
    }
    if (!std::exchange(started_, true)) start();
    job_ = &job;
    ++epoch_;
    epoch_.notify_all();
    job.work();
    job_ = nullptr;
    for (unsigned turn = 0; inside_ > 0; ++turn) {
      relax(turn);
      is_cancelled();  // the others hear of it only through this thread
    }
    busy_ = false;
  }

 private:
  void start() {
    try {
      for (int i = 1; i < thread_count(); ++i) std::thread([this, i] { serve(i); }).detach();
    } catch (const std::system_error& error) {
      log(text("the pool goes on with fewer threads: {}", error.what()));
    }
  }

  [[noreturn]] void serve(int number) {
    pool_seat = number;
    for (std::uint32_t seen = 0;;) {
      const auto sleep_at = std::chrono::steady_clock::now() + spin_time;
      for (unsigned turn = 0; epoch_ == seen && std::chrono::steady_clock::now() < sleep_at; ++turn) relax(turn);
      epoch_.wait(seen);
      seen = epoch_;
      ++inside_;
      if (Job* job = job_) job->work();
      --inside_;
    }
  }

  alignas(64) std::atomic<std::uint32_t> epoch_ = 0;
  std::atomic<Job*> job_ = nullptr;
  alignas(64) std::atomic<int> inside_ = 0;
  std::atomic<bool> busy_ = false;
  bool started_ = false;
};

// Its threads never end, so it is never destroyed. A forked child has none of them, and starts afresh.
Pool& pool() {
  static Pool* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *instance;
}

// The flags are the seventh field after the name. One says that the process has forked, and not started a program
// since.
bool is_forked() {
  constexpr unsigned forked_flag = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & forked_flag) != 0;
}

// Through a function that GNU's, LLVM's and Intel's runtimes all have.
class OpenMp {
 public:
  [[nodiscard]] bool is_loaded() const { return parallel_ != nullptr; }

  // A forked child has lost the team, and has only the pool.
  [[nodiscard]] bool has_team() const { return had_team_ && process_.is_current(); }

  // Not the affinity mask's count: OMP_PROC_BIND pins the first thread to one processor.
  [[nodiscard]] int limit() const { return limit_; }

  // A smaller team would make the runtime end threads and start them again, so those beyond our count join and do
  // nothing.
  void run(Job& job, int threads) const {
    const auto join = [](void* shared) {
      Job& joined = *static_cast<Job*>(shared);
      if (joined.places-- > 0) joined.work();
    };
    job.places = threads;
    parallel_(join, &job, 0, 0);
  }

 private:
  using Parallel = void(void (*)(void*), void*, unsigned threads, unsigned flags);
  Parallel* parallel_ = reinterpret_cast<Parallel*>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  bool had_team_ = !is_forked();
  Process process_;
  int limit_ = threads_asked_for().value_or(container_limit());
};

const OpenMp& openmp() {
  static const OpenMp runtime;
  return runtime;
}

thread_local int host_threads = 0;  // of an OpenMpGuest
thread_local Interruption* interrupter = nullptr;

}  // namespace

OpenMpGuest::OpenMpGuest(int threads)
    : outer_(std::exchange(host_threads, threads > 0 ? std::min(threads, openmp().limit()) : 0)) {}
OpenMpGuest::~OpenMpGuest() { host_threads = outer_; }

int thread_count() {
  static const int count = threads_asked_for().value_or(std::min(allowed_processors(), container_limit()));
  return count;
}

int threads_at_hand() { return host_threads > 0 ? host_threads : thread_count(); }

std::int64_t parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task,
                          const std::atomic<bool>* yield) {
  Job job{count, &task, yield};
  if (count > 1 && threads_at_hand() > 1) {
    const bool has_team = host_threads > 0 && openmp().is_loaded() && openmp().has_team();
    has_team ? openmp().run(job, host_threads) : pool().run(job);
  } else {
    job.work();
  }
  check_cancelled();
  if (job.failure) std::rethrow_exception(job.failure);
  return std::min(job.next.load(), count);
}

Interruptible::Interruptible(Interruption* interruption) : outer_(std::exchange(interrupter, interruption)) {}
Interruptible::~Interruptible() { interrupter = outer_; }

namespace {

// Each thread starts on a range of its own, and then helps the others. So from kernel to kernel it meets much the same
// rows, which are in its own cache. Tasks are drawn in batches, as drawing one costs as much as a short one takes.
void in_batches(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  constexpr std::int64_t least_batches = 64;  // for each thread, so that they end together
  constexpr std::int64_t most_ranges = 64;
  struct alignas(64) Range {
    std::atomic<std::int64_t> drawn;
  };
  const std::int64_t threads = std::min<std::int64_t>(threads_at_hand(), count);
  const std::int64_t ranges = std::min(threads, most_ranges);
  const std::int64_t size = std::max<std::int64_t>(count / (least_batches * threads_at_hand()), 1);
  std::array<Range, most_ranges> own;
  const auto work = [&](std::int64_t turn) {
    const std::int64_t seat = host_threads > 0 ? turn : pool_seat;
    for (std::int64_t range = seat % ranges, left = ranges; left > 0; range = (range + 1) % ranges, --left) {
      const auto [begin, end] = std::pair(count * range / ranges, count * (range + 1) / ranges);
      for (std::int64_t first = 0; (first = begin + own.at(range).drawn.fetch_add(size)) < end; check_cancelled()) {
        for (std::int64_t i = first; i < std::min(end, first + size); ++i) task(i);
      }
    }
  };
  parallel_for(threads, std::cref(work));
}

}  // namespace

void interruptible_for(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  if (interrupter == nullptr) return in_batches(count, task);
  Interruption& interruption = *interrupter;
  for (std::int64_t done = 0;; interruption.serve()) {
    const auto watchful = [&, due = interruption.due](std::int64_t i) {
      task(done + i);
      if (due != decltype(due)::max() && std::chrono::steady_clock::now() >= due) interruption.wanted = true;
    };
    done += parallel_for(count - done, std::cref(watchful), &interruption.wanted);
    if (done == count) return;
  }
}

}  // namespace bitlathe::cpu
