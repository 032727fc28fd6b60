#include "runtime/timeline.hpp"

#include <atomic>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <vector>

#include "support/error.hpp"
#include "support/files.hpp"

namespace bitlathe::timeline {
namespace {

constexpr std::size_t most_spans = 1'000'000;

struct Span {
  std::string track;
  std::string name;
  Clock::time_point began;
  Clock::time_point ended;
};

struct Spans {
  std::atomic<bool> wanted = false;
  std::mutex mutex;
  std::vector<Span> all;
};

// Never destroyed, as threads may add to it while the process ends.
Spans& spans() {
  static Spans& instance = *new Spans;
  return instance;
}

double microseconds(Clock::duration time) { return 1e6 * Seconds(time).count(); }

}  // namespace

void start() {
  if (spans().wanted.exchange(true)) throw value_error("a timeline is being taken already");
}

void add(std::string_view device, std::string_view track, std::string_view name, Clock::time_point began) {
  if (!spans().wanted) return;
  const std::scoped_lock lock(spans().mutex);
  if (spans().wanted && spans().all.size() < most_spans)
    spans().all.push_back({text("{} {}", device, track), std::string(name), began, Clock::now()});
}

void finish(const std::filesystem::path& path) {
  using Json = nlohmann::json;
  std::unique_lock lock(spans().mutex);
  spans().wanted = false;
  const std::vector<Span> taken = std::exchange(spans().all, {});
  lock.unlock();
  Json events = Json::array();
  std::map<std::string, std::size_t> numbers;
  for (const auto& [track, name, began, ended] : taken) {
    const std::size_t number = numbers.try_emplace(track, numbers.size() + 1).first->second;
    events.push_back({{"ph", "X"},
                      {"pid", 1},
                      {"tid", number},
                      {"name", name},
                      {"ts", microseconds(began.time_since_epoch())},
                      {"dur", microseconds(ended - began)}});
  }
  for (const auto& [track, number] : numbers)
    events.push_back({{"ph", "M"}, {"pid", 1}, {"tid", number}, {"name", "thread_name"}, {"args", {{"name", track}}}});
  write_file_atomically(path, Json{{"traceEvents", events}}.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace bitlathe::timeline
