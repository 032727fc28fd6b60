#include "runtime/queue/script.hpp"

#include <algorithm>
#include <array>

#include "base/support/text.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/queue/recording.hpp"

namespace bitlathe::queue {
namespace {

// Long enough to hide the gap between two graphs, and short enough for urgent work to wait behind.
constexpr double slice_seconds = 400e-6;

// On the CPU, a dispatch below this gains more from running beside others than from all the threads.
constexpr double small_seconds = 20e-6;

constexpr int branch_count = 4;

// A slice's dispatches, and for each the earlier ones among them that it must follow.
struct Part {
  std::vector<Dispatch> dispatches;
  std::vector<std::vector<int>> needs;
  std::vector<Work> work;
};

// A dispatch continues the branch that ends with one it needs, or else takes the next in turn.
void run_in_branches(Engine& engine, const Part& part, Stream trunk) {
  std::array<Buffer, branch_count> streams;
  std::array<int, branch_count> tails{-1, -1, -1, -1};
  std::vector<Mark> marks;
  const Mark start = engine.mark(trunk);
  int turn = 0;
  for (int i = 0; i < std::ssize(part.dispatches); ++i) {
    const std::vector<int>& needs = part.needs[i];
    auto branch = std::ranges::find_first_of(tails, needs) - tails.begin();
    if (branch == branch_count) branch = turn++ % branch_count;
    if (branch > 0 && !streams.at(branch)) {
      streams.at(branch) = engine.new_stream(false);
      engine.follow(streams.at(branch).get(), start);
    }
    const Stream stream = branch > 0 ? streams.at(branch).get() : trunk;
    for (const int earlier : needs) {
      if (earlier != tails.at(branch)) engine.follow(stream, marks[earlier]);
    }
    part.work[i](stream);
    marks.push_back(engine.mark(stream));
    tails.at(branch) = i;
  }
  for (const int tail : std::span(tails).subspan(1)) {
    if (tail >= 0) engine.follow(trunk, marks[tail]);
  }
}

// A wave is one dispatch, or small neighbours of which none needs another.
void run_in_waves(const Part& part) {
  const auto is_small = [&](int i) { return part.dispatches[i].seconds < small_seconds; };
  for (int first = 0, end = 1; first < std::ssize(part.dispatches); first = end++) {
    while (end < std::ssize(part.dispatches) && is_small(first) && is_small(end) &&
           (part.needs[end].empty() || part.needs[end].back() < first))
      ++end;
    if (end == first + 1) {
      part.work[first](nullptr);
    } else {
      cpu::parallel_for(end - first, [&](std::int64_t i) { part.work[first + i](nullptr); });
    }
  }
}

Slice slice_of(Engine& engine, std::vector<Dispatch> dispatches, double seconds) {
  const auto part = std::make_shared<Part>(Part{std::move(dispatches), {}, {}});
  for (const Dispatch& dispatch : part->dispatches) part->work.push_back(dispatch.prepare(dispatch.arrays));
  if (engine.is_host() || engine.has_streams()) part->needs = dependencies(part->dispatches);
  const Dispatch& first = part->dispatches[0];
  const std::size_t others = part->dispatches.size() - 1;
  Slice slice{others > 0 ? text("{} and {} more", first.name, others) : first.name, seconds, engine.is_host(),
              engine.has_streams() && !first.needs_host};
  if (slice.is_graph) {
    const Unrecorded at_once;
    const auto graph = engine.record([&engine, part](Stream stream) { run_in_branches(engine, *part, stream); });
    slice.run = [graph, holds_the_weights = part](Stream stream) { graph(stream); };
  } else {
    slice.run = [&engine, part](Stream stream) {
      const Unrecorded at_once;
      if (engine.is_host()) return run_in_waves(*part);
      for (const Work& work : part->work) work(stream);
    };
  }
  return slice;
}

}  // namespace

Script::Script(Engine& engine, std::vector<Dispatch> dispatches) {
  for (const Dispatch& dispatch : dispatches) footprint.add(dispatch);
  for (auto next = dispatches.begin(); next != dispatches.end();) {
    std::vector<Dispatch> batch;
    double sum = 0;
    do {
      sum += next->seconds;
      batch.push_back(std::move(*next++));
    } while (next != dispatches.end() && sum + next->seconds <= slice_seconds && !next->needs_host &&
             !batch[0].needs_host);
    slices.push_back(slice_of(engine, std::move(batch), sum));
    seconds += sum;
  }
}

}  // namespace bitlathe::queue
