#include "runtime/timeline.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <vector>

#include "support/error.hpp"
#include "support/files.hpp"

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

// Never destroyed, as threads may add to it while the process ends.
Timeline& current() {
  static Timeline& instance = *new Timeline;
  return instance;
}

double microseconds(Clock::time_point time) { return 1e6 * Seconds(time.time_since_epoch()).count(); }

// Perfetto drops a span that overlaps another of its row in part, so a track gets as many rows as it needs.
void add_track(const std::string& track, const std::vector<Interval<Moment>>& spans, std::size_t& rows, Json& events) {
  std::vector<Interval<Clock::time_point>> timed;
  timed.reserve(spans.size());
  for (const auto& [name, began, ended] : spans) timed.push_back({name, began(), ended()});
  std::ranges::stable_sort(timed, {}, &Interval<Clock::time_point>::began);
  std::vector<Clock::time_point> ends;
  for (const Interval<Clock::time_point>& span : timed) {
    const std::size_t row = std::ranges::find_if(ends, [&](auto end) { return end <= span.began; }) - ends.begin();
    const std::size_t number = rows + row + 1;
    if (row == ends.size()) {
      ends.emplace_back();
      events.push_back(
          {{"ph", "M"}, {"pid", 1}, {"tid", number}, {"name", "thread_name"}, {"args", {{"name", track}}}});
    }
    ends[row] = std::max(span.began, span.ended);
    events.push_back({{"ph", "X"},
                      {"pid", 1},
                      {"tid", number},
                      {"name", span.name},
                      {"ts", microseconds(span.began)},
                      {"dur", 1e6 * Seconds(ends[row] - span.began).count()}});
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
  const auto tracks = std::exchange(current().tracks, {});
  lock.unlock();
  Json events = Json::array();
  for (std::size_t rows = 0; const auto& [track, spans] : tracks) add_track(track, spans, rows, events);
  write_file_atomically(path,
                        Json{{"traceEvents", std::move(events)}}.dump(-1, ' ', false, Json::error_handler_t::replace));
}

Span::Span(Engine& engine, std::optional<Stream> stream) : engine_(&engine), stream_(stream), began_(now()) {}

Moment Span::now() const noexcept try {
  if (!current().wants_more) return {};
  return stream_ ? engine_->moment(*stream_) : engine_->Engine::moment(nullptr);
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
