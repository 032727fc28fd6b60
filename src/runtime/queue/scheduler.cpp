#include "runtime/queue/scheduler.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <ranges>
#include <thread>

#include "base/support/cancellation.hpp"
#include "base/support/error.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/numa.hpp"
#include "runtime/timeline.hpp"

namespace bitlathe::queue {
namespace {

using Lock = std::unique_lock<std::mutex>;

constexpr std::size_t most_jobs = 10'000;
constexpr std::size_t most_flights = 2;
constexpr double longest_deadline_ms = 1e12;
constexpr std::chrono::milliseconds polling_time{2};  // a sleeping thread takes tens of microseconds to wake

class Queue;

// Jobs wait for those of other devices, so the queues share a lock.
struct Scheduler {
  std::mutex mutex;
  std::condition_variable finished;
  std::map<const Engine*, Queue*> queues;
};

// Its threads never end, so it is never destroyed. A forked child has none of them, and starts afresh.
Scheduler& scheduler() {
  static Scheduler* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&scheduler()) Scheduler; });
    return new Scheduler;
  }();
  return *instance;
}

// It is only ever held for microseconds, which is less than going to sleep takes.
Lock lock_scheduler() {
  Lock lock(scheduler().mutex, std::try_to_lock);
  for (int turn = 0; turn < 2000 && !lock; ++turn) static_cast<void>(lock.try_lock());
  if (!lock) lock.lock();
  return lock;
}

bool is_done(const std::shared_ptr<Job>& job) { return job->done; }
bool has_all_started(const Job& job) { return job.failure || job.next == job.script->slices.size(); }

class Queue {
 public:
  explicit Queue(Engine& engine) : engine_(&engine) {
    lanes_[0].stream = engine.new_stream(false);
    lanes_[1].stream = engine.new_stream(true);
    std::thread([this] { serve(); }).detach();
  }

  // With the lock.
  void add(const std::shared_ptr<Job>& job) {
    if (jobs_.size() == most_jobs)
      throw value_error("{} has {} submissions that are not done; wait for some", engine_->label, most_jobs);
    for (const auto& [engine, queue] : scheduler().queues) {
      for (const std::shared_ptr<Job>& earlier : std::views::reverse(queue->jobs_)) {
        if (!job->script->footprint.conflicts_with(earlier->script->footprint)) continue;
        job->follows.push_back(earlier);
        if (earlier->script == job->script) break;  // which follows the rest
      }
    }
    bool has_hurried = false;
    for (const auto* list : {&job->needs, &job->follows}) {
      for (const std::shared_ptr<Job>& earlier : *list) has_hurried |= earlier->hurry(job->priority, job->deadline);
    }
    if (has_hurried) alert_others();
    jobs_.push_back(job);
    stale_ = interruption_.wanted = true;
  }

  void wake() { woken_.notify_one(); }

  // Starts what can start, unless another thread is doing that. One that passes by starts only graphs.
  void drive(bool is_passing_by = true) {
    if (driven_.exchange(true)) return;
    const Cancellation::Worker of_nobody(nullptr);  // the work may be another thread's
    while (land(), stale_.exchange(false) && take_turn(is_passing_by)) stale_ = true;
    driven_ = false;
  }

 private:
  struct Flight {
    Job* job;
    Mark end;
  };

  // Only the thread that drives touches one.
  struct Lane {
    Buffer stream;
    std::deque<Flight> flights;
  };

  [[noreturn]] void serve() {
    run_near(engine_->sysfs_folder());
    for (;; std::this_thread::yield()) {
      drive(false);
      if (stale_ || in_flight_ > 0) continue;
      Lock lock = lock_scheduler();
      woken_.wait(lock, [&] { return stale_ || in_flight_ > 0; });
    }
  }

  // Has the other devices' queues choose again.
  void alert_others() const {
    for (const auto& [engine, queue] : scheduler().queues) {
      if (queue == this || queue->jobs_.empty()) continue;
      queue->stale_ = queue->interruption_.wanted = true;
      queue->wake();
    }
  }

  void land() {
    for (Lane& lane : lanes_) {
      while (!lane.flights.empty()) {
        const Flight& flight = lane.flights.front();
        std::exception_ptr failure;
        try {
          if (!engine_->has_passed(flight.end)) break;
        } catch (...) {
          failure = std::current_exception();
        }
        const Lock lock = lock_scheduler();
        if (!flight.job->failure) flight.job->failure = failure;
        --flight.job->flights;
        lane.flights.pop_front();
        stale_ = true;
        --in_flight_;
      }
    }
  }

  // On a stream, a job can be queued behind one whose memory it shares.
  [[nodiscard]] bool is_held_up(const Job& job) const {
    return !std::ranges::all_of(job.needs, is_done) || std::ranges::any_of(job.follows, [&](const auto& earlier) {
      return !earlier->done && (earlier->engine != engine_ || !earlier->last || !has_all_started(*earlier));
    });
  }

  bool has_inputs(Job& job) try {
    if (job.inputs && !engine_->has_passed(job.inputs)) return stale_ = true, false;
    return job.inputs = nullptr, true;
  } catch (...) {
    job.failure = std::current_exception();
    return true;
  }

  // Ends the jobs that have nothing left. `dropped` gets what they held, to be freed without the lock.
  std::vector<Job*> ready_jobs(std::vector<std::shared_ptr<const void>>& dropped) {
    std::vector<Job*> ready;
    for (const std::shared_ptr<Job>& job : jobs_) {
      if (is_held_up(*job) || !has_inputs(*job)) continue;
      for (const std::shared_ptr<Job>& needed : std::exchange(job->needs, {})) {
        if (!job->failure) job->failure = needed->failure;
      }
      if (!has_all_started(*job)) {
        ready.push_back(job.get());
      } else if (job->flights == 0 && std::ranges::all_of(job->follows, is_done)) {
        dropped.push_back(std::move(job->script));
        job->follows.clear();
        job->last = nullptr;
        job->ended = Clock::now();
        job->done = true;
      }
    }
    if (std::erase_if(jobs_, is_done) == 0) return ready;
    scheduler().finished.notify_all();
    alert_others();
    return ready;
  }

  // A job overtakes on the urgent stream, and those below it then wait until that is empty. Null if it must wait.
  Lane* lane_for(const Job& job, const Ranking& ranking) {
    auto& [usual, urgent] = lanes_;
    const auto is_overtaken = [&](const Flight& flight) { return ranking.outranks(job, *flight.job); };
    if (!urgent.flights.empty() && ranking.outranks(*urgent.flights.back().job, job)) return nullptr;
    const bool overtakes = !usual.flights.empty() && is_overtaken(usual.flights.back());
    Lane& lane = overtakes ? urgent : usual;
    return lane.flights.size() < most_flights ? &lane : nullptr;
  }

  // Gives `job` the turn. False if it has a paused slice to go on with, which happens when the slices that paused it
  // have returned.
  bool grant_turn(std::span<Job* const> ready, Job& job, Clock::time_point now) {
    interruption_.due = Job::never;
    if (job.running && &job != innermost_) return false;
    charge(ready, job, now);
    if (job.turn_ends > now) interruption_.due = job.turn_ends;
    return !job.running;
  }

  // Starts one slice, if one can start.
  bool take_turn(bool is_passing_by) {
    std::vector<std::shared_ptr<const void>> dropped;
    Lock lock = lock_scheduler();
    interruption_.wanted = false;
    const std::vector<Job*> ready = ready_jobs(dropped);
    if (ready.empty()) return false;
    double backlog = 0;
    for (const std::shared_ptr<Job>& job : jobs_) backlog += job->left;
    const Clock::time_point now = Clock::now();
    const Ranking ranking(now, backlog);
    Job& job = ranking.choose(ready);
    Lane* lane = lane_for(job, ranking);
    if (lane == nullptr) return false;
    if (is_passing_by && !job.script->slices[job.next].is_graph) {  // which is for the queue's own thread
      stale_ = true;
      wake();
      return false;
    }
    if (!grant_turn(ready, job, now)) return false;
    start(job, *lane, lock);
    return true;
  }

  void start(Job& job, Lane& lane, Lock& lock) {
    const Stream stream = lane.stream.get();
    std::vector<Mark> marks{job.stream != stream ? job.last : nullptr};
    for (const std::shared_ptr<Job>& earlier : job.follows) {
      if (earlier->engine == engine_ && earlier->stream != stream) marks.push_back(earlier->last);
    }
    const Slice& slice = job.script->slices[job.next];
    Flight flight{&job, {}};
    job.running = true;
    const Job* paused_by_it = std::exchange(innermost_, &job);
    lock.unlock();
    std::exception_ptr failure;
    const auto attempt = [&](const auto& step) {
      try {
        step();
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    };
    attempt([&] {
      for (const Mark& mark : marks) engine_->follow(stream, mark);
      const cpu::Interruptible paused(slice.may_pause ? &interruption_ : nullptr);
      timeline::Span span(*engine_, stream);
      slice.run(stream);
      span.end(&lane == lanes_.data() ? "queue" : "urgent queue", slice.name);
    });
    attempt([&] { flight.end = engine_->mark(stream); });  // even of a part, which may still be running
    lock = lock_scheduler();
    job.running = false;
    innermost_ = paused_by_it;
    job.turn_ends = {};
    job.failure = failure;
    job.left -= slice.seconds;
    ++job.next;
    if (!flight.end) return;
    std::tie(job.last, job.stream) = std::pair(flight.end, stream);
    ++job.flights;
    ++in_flight_;
    lane.flights.push_back(std::move(flight));
    wake();
  }

  Engine* engine_;
  std::deque<std::shared_ptr<Job>> jobs_;  // oldest first
  std::array<Lane, 2> lanes_;
  const Job* innermost_ = nullptr;  // of those that are running
  std::condition_variable woken_;
  std::atomic<bool> driven_ = false;
  std::atomic<bool> stale_ = false;  // something has changed since the last turn
  std::atomic<int> in_flight_ = 0;
  cpu::Interruption interruption_{[this] {
    while (take_turn(false)) {
    }
  }};
};

void check_process(const Job& job) {
  if (!job.done && !job.process.is_current())
    throw value_error("this work was submitted before the process forked, and goes on only in the parent");
}

}  // namespace

std::shared_ptr<Job> submit(Engine& engine, std::shared_ptr<const Script> script, const SubmitOptions& options) {
  auto job = std::make_shared<Job>();
  if (const std::optional<double> given = options.deadline_ms) {
    if (!(*given >= 0)) throw value_error("deadline_ms is {} but must be 0 or more", *given);
    const Seconds time(std::min(*given, longest_deadline_ms) / 1e3);
    job->deadline = job->promised = job->submitted + std::chrono::duration_cast<Clock::duration>(time);
  }
  job->engine = &engine;
  job->priority = options.priority;
  job->left = script->seconds;
  job->script = std::move(script);
  for (const Event& event : options.after) check_process(*job->needs.emplace_back(event.job()));
  if (engine.is_capturing(options.stream)) throw value_error("a list cannot be submitted as part of a CUDA graph");
  if (!engine.is_idle(options.stream)) job->inputs = engine.mark(options.stream);

  Lock lock = lock_scheduler();
  auto& queues = scheduler().queues;
  if (!queues.contains(&engine)) queues.emplace(&engine, new Queue(engine));
  Queue& queue = *queues[&engine];
  queue.add(job);
  lock.unlock();
  if (engine.has_streams()) queue.drive();
  lock = lock_scheduler();  // so that its thread is not between looking and sleeping
  lock.unlock();
  queue.wake();
  return job;
}

bool wait_until(const Job& job, Clock::time_point limit) {
  check_process(job);
  if (job.done) return true;
  Lock lock = lock_scheduler();
  if (job.engine->has_streams()) {
    Queue& queue = *scheduler().queues.at(job.engine);
    lock.unlock();
    const Clock::time_point sleep_at = std::min(limit, Clock::now() + polling_time);
    for (; !job.done && Clock::now() < sleep_at; std::this_thread::yield()) queue.drive();
    if (job.done) return true;
    lock.lock();
  }
  const auto is_over = [&] { return job.done.load(); };
  while (!scheduler().finished.wait_until(lock, std::min(limit, Clock::now() + Cancellation::interval), is_over)) {
    if (Clock::now() >= limit) return false;
    lock.unlock();
    check_cancelled();
    lock.lock();
  }
  return true;
}

}  // namespace bitlathe::queue
