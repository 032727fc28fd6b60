#include "runtime/backends/cpu/thread_pool.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <vector>

namespace bitlathe::cpu {
namespace {

void run_each_once(std::int64_t count) {
  std::vector<int> runs(count);
  EXPECT_EQ(parallel_for(count, [&](std::int64_t task) { ++runs[task]; }), count);
  EXPECT_EQ(std::ranges::count(runs, 1), count);
}

TEST(ThreadPool, ServesSeveralCallersAtOnce) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([] {
      for (int count = 0; count < 500; ++count) run_each_once(count);
    });
  }
}

TEST(ThreadPool, ATaskMayUseThePool) { parallel_for(16, run_each_once); }

TEST(ThreadPool, AFailureReachesTheCaller) {
  EXPECT_THROW(parallel_for(100, [](std::int64_t task) { task == 50 ? throw std::range_error("50") : void(); }),
               std::range_error);
  run_each_once(100);
}

TEST(ThreadPool, YieldsBetweenTasks) {
  std::atomic<bool> yield = false;
  std::vector<int> runs(1000);
  const std::int64_t done = parallel_for(
      1000,
      [&](std::int64_t task) {
        ++runs[task];
        if (task >= 10) yield = true;
      },
      &yield);
  EXPECT_GT(done, 10);
  EXPECT_LE(done, 10 + thread_count());
  EXPECT_EQ(std::count(runs.begin(), runs.begin() + done, 1), done);
  EXPECT_EQ(std::ranges::count(runs, 0), 1000 - done);
}

}  // namespace
}  // namespace bitlathe::cpu
