#include "runtime/timeline.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/fork.hpp"

namespace bitlathe::timeline {
namespace {

using Json = nlohmann::json;

constexpr std::size_t most_spans = 1'000'000;

template <typename Time>
struct Interval {
  std::string name;
  Time began;
  Time ended;
};

struct Timeline {
  std::atomic<bool> wants_more = false;
  std::mutex mutex;
  std::filesystem::path path;  // while it is being taken
  std::map<std::string, std::vector<Interval<Moment>>> tracks;
  std::size_t spans = 0;
};

// Never destroyed, as threads may add to it while the process ends. A forked child leaves it to its parent.
Timeline& current() {
  static Timeline* const instance = [] {
    pthread_atfork(nullptr, nullptr, [] { abandon(current()); });
    return new Timeline;
  }();
  return *instance;
}

double microseconds(Clock::duration time) { return 1e6 * Seconds(time).count(); }

std::string in_json(const std::string& name) { return Json(name).dump(-1, ' ', false, Json::error_handler_t::replace); }

// In the order of their starts.
std::vector<Interval<Clock::time_point>> resolved(std::vector<Interval<Moment>> spans) {
  std::vector<Interval<Clock::time_point>> timed;
  for (Interval<Moment>& span : spans) try {
      timed.push_back({std::move(span.name), span.began(), span.ended()});
    } catch (const Error& error) {  // the device has failed, and says so to whoever uses it
      log(error.what());
    }
  std::ranges::stable_sort(timed, {}, &Interval<Clock::time_point>::began);
  return timed;
}

// Perfetto drops a span that overlaps another of its row in part, so a track gets as many rows as it needs.
void add_track(const std::string& track, std::vector<Interval<Moment>> spans, std::size_t& rows, std::string& events) {
  std::vector<Clock::time_point> ends;
  for (const Interval<Clock::time_point>& span : resolved(std::move(spans))) {
    const std::size_t row = std::ranges::find_if(ends, [&](auto end) { return end <= span.began; }) - ends.begin();
    const std::size_t number = rows + row + 1;
    if (row == ends.size()) {
      ends.emplace_back();
      events +=
          text(R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":{}}}}},)", number, in_json(track));
    }
    ends[row] = std::max(span.began, span.ended);
    events += text(R"({{"ph":"X","pid":1,"tid":{},"name":{},"ts":{:.3f},"dur":{:.3f}}},)", number, in_json(span.name),
                   microseconds(span.began.time_since_epoch()), microseconds(ends[row] - span.began));
  }
  rows += ends.size();
}

}  // namespace

void start(const std::filesystem::path& path) {
  const DraftFile can_be_written(path);
  const std::scoped_lock lock(current().mutex);
  if (!current().path.empty()) throw value_error("a timeline is being taken already");
  current().path = absolute(path);
  current().spans = 0;
  current().wants_more = true;
}

void finish() {
  std::unique_lock lock(current().mutex);
  current().wants_more = false;
  const std::filesystem::path path = std::exchange(current().path, {});
  auto tracks = std::exchange(current().tracks, {});
  lock.unlock();
  if (path.empty()) return;
  std::string events = R"({"traceEvents":[)";
  for (std::size_t rows = 0; auto& [track, spans] : tracks) add_track(track, std::move(spans), rows, events);
  if (events.back() == ',') events.pop_back();
  write_file_atomically(path, events.append("]}"));
}

Span::Span(Engine& engine, Stream stream) : engine_(&engine), stream_(stream), began_(now()) {}

Moment Span::now() const noexcept try {
  if (!current().wants_more) return {};
  return engine_->moment(stream_);
} catch (const std::exception&) {  // the device has failed, and says so to whoever uses it
  return {};
}

void Span::end(std::string_view track, std::string_view name) noexcept {
  Moment ended = began_ ? now() : nullptr;
  if (!ended) return;
  const std::scoped_lock lock(current().mutex);
  if (!current().wants_more) return;
  current().tracks[text("{} {}", engine_->label, track)].push_back({std::string(name), began_, std::move(ended)});
  current().wants_more = ++current().spans < most_spans;
}

}  // namespace bitlathe::timeline
