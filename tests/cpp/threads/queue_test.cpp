#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <latch>
#include <random>

#include "base/support/error.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/queue/command_list.hpp"
#include "threaded_engine.hpp"

namespace bitlathe::queue {
namespace {

using Numbers = std::array<std::uint64_t, 16>;

constexpr double whole_slice = 1e-3;

Commands list_of(Engine& engine, std::vector<Dispatch> dispatches) {
  return Commands(std::make_shared<CommandList>(engine, std::move(dispatches)));
}

Commands doing(const std::function<void()>& work, int times = 1, Engine& engine = host_engine()) {
  const auto prepare = [work](std::span<const ArrayView> /*none*/) -> Work {
    return [work](Stream stream) { ThreadedEngine::post(stream, work); };
  };
  return list_of(engine, std::vector(times, Dispatch{"work", whole_slice, false, prepare}));
}

// Its result depends on the order in which it and its likes run.
Dispatch mixing(Numbers& numbers, std::mt19937& random) {
  const auto prepare = [](std::span<const ArrayView> arrays) -> Work {
    const auto mix = [from = static_cast<const std::uint64_t*>(arrays[0].data),
                      to = static_cast<std::uint64_t*>(arrays[1].data)] {
      to[0] = 31 * to[1] + from[0];
      to[1] = 37 * to[0] + from[1] + 1;
    };
    return [mix](Stream stream) { ThreadedEngine::post(stream, mix); };
  };
  Dispatch dispatch{"mix", random() % 8 == 0 ? whole_slice : 1e-6, false, prepare};
  for (const bool is_written : {false, true})
    dispatch.add({&numbers.at(random() % (numbers.size() - 1)), DType::uint64, {2}, {1}}, is_written);
  return dispatch;
}

// Holds the host's queue, so that several jobs are there when it next chooses.
class Gate {
 public:
  Gate() { entered_.wait(); }
  void open() {
    opened_.count_down();
    event_.wait();
  }

 private:
  std::latch entered_{1};
  std::latch opened_{1};
  Event event_ = doing([this] { entered_.count_down(), opened_.wait(); }).submit();
};

TEST(Queue, AnyMixOfDevicesAndRanksGivesTheResultOfRunningInOrder) {
  std::vector<std::jthread> submitters;
  for (unsigned seed = 0; seed < 3; ++seed) {
    submitters.emplace_back([seed] {
      std::mt19937 random(seed);
      Numbers numbers{};
      Numbers expected{};
      std::vector<Event> events;
      for (int list = 0; list < 100; ++list) {
        std::vector<Dispatch> dispatches;
        for (auto count = random() % 6; count > 0; --count) {
          std::mt19937 same = random;
          const Dispatch twin = mixing(expected, same);
          twin.prepare(twin.arrays)(nullptr);
          dispatches.push_back(mixing(numbers, random));
        }
        const Commands commands = list_of(random() % 3 == 0 ? host_engine() : threaded_engine(), dispatches);
        events.push_back(commands.submit({.priority = static_cast<int>(random() % 4)}));
      }
      std::ranges::for_each(events, &Event::wait);
      EXPECT_EQ(numbers, expected);
    });
  }
}

TEST(Queue, ADeadlineAtRiskGoesFirstThenPriorityThenAge) {
  std::string order;
  const auto note = [&](char letter) { return doing([&order, letter] { order += letter; }); };
  Gate gate;
  const Event inherits = note('b').submit({.priority = -5});
  const std::vector events{
      note('e').submit(), note('f').submit(), note('d').submit({.priority = 1, .deadline_ms = 1e9}),
      note('c').submit({.priority = 2, .after = {inherits}}), note('a').submit({.priority = -1, .deadline_ms = 0})};
  gate.open();
  std::ranges::for_each(events, &Event::wait);
  EXPECT_EQ(order, "abcdef");
  EXPECT_TRUE(events[4].missed_deadline());
  EXPECT_FALSE(events[2].missed_deadline());
}

TEST(Queue, TheLowestPriorityGetsATenth) {
  std::string order;
  Gate gate;
  const std::vector events{doing([&] { order += 'l'; }, 20).submit(),
                           doing([&] { order += 'h'; }, 100).submit({.priority = 1})};
  gate.open();
  std::ranges::for_each(events, &Event::wait);
  EXPECT_EQ(order[0], 'h');
  EXPECT_NEAR(std::ranges::count(order.substr(0, 100), 'l'), 10, 1);
}

TEST(Queue, UrgentWorkGetsInBetweenTiles) {
  std::atomic<bool> served = false;
  std::atomic<int> before = 0;
  std::atomic<int> all = 0;
  std::latch started(1);
  std::latch submitted(1);
  const Event batch = doing([&] {
                        cpu::interruptible_for(1000, [&](std::int64_t tile) {
                          if (tile == 0) started.count_down();
                          submitted.wait();
                          before += served ? 0 : 1;
                          ++all;
                        });
                      }).submit();
  started.wait();
  const Event urgent = doing([&] { served = true; }).submit({.priority = 1});
  submitted.count_down();
  batch.wait();
  urgent.wait();
  EXPECT_LE(before, cpu::thread_count());
  EXPECT_EQ(all, 1000);
}

// Each urgent job submits the next, and is paused by that. The batch must end before they run out.
TEST(Queue, APausedSliceGetsItsTenth) {
  std::atomic<int> left = 2000;
  std::atomic<int> tiles = 0;
  std::latch ended(1);
  std::optional<Commands> urgent;
  urgent = doing([&] {
    if (--left == 0 || tiles == 100) return ended.count_down();
    static_cast<void>(urgent->submit({.priority = 1}));
    cpu::interruptible_for(1, [](std::int64_t /*tile*/) {});
  });
  doing([&] {
    static_cast<void>(urgent->submit({.priority = 1}));
    cpu::interruptible_for(100, [&](std::int64_t /*tile*/) { ++tiles; });
  })
      .submit()
      .wait();
  ended.wait();
  EXPECT_GT(left, 0);
}

TEST(Queue, UrgentWorkOvertakesAStreamThatIsBusy) {
  std::latch urgent_done(1);
  const Event batch = doing([&] { urgent_done.wait(); }, 5, threaded_engine()).submit();
  doing([] {}, 1, threaded_engine()).submit({.priority = 1}).wait();
  EXPECT_FALSE(batch.done());
  urgent_done.count_down();
  batch.wait();
}

TEST(Queue, AFailureReachesWhatComesAfterItAndNothingElse) {
  int runs = 0;
  const Event failed = doing([] { throw value_error("no"); }, 3).submit();
  const Event later = doing([&] { runs += 10; }, 1, threaded_engine()).submit({.after = {failed}});
  EXPECT_THROW(later.wait(), Error);
  EXPECT_THROW(failed.wait(), Error);
  doing([&] { ++runs; }).submit().wait();
  EXPECT_EQ(runs, 1);
}

}  // namespace
}  // namespace bitlathe::queue
