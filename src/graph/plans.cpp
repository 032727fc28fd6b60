#include "graph/plans.hpp"

#include <algorithm>
#include <ranges>

#include "graph/emit/runs.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::size_t most_plans = 1024;

bool shares_buckets(const Shape& planned, const Shape& granules, const Shape& given) {
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (granules[i] == 0 ? given[i] != planned[i] : bucket_of(given[i]).high != bucket_of(planned[i]).high)
      return false;
  }
  return true;
}

}  // namespace

void Plans::adopt(std::vector<Outline> precedents) {
  precedents_ = std::move(precedents);
  for (std::size_t i = 0; i < precedents_.size(); ++i) adopted_.insert(i);
}

Kernels Plans::all_kernels() const {
  Kernels all = kernels;
  all.insert(shared.packing.begin(), shared.packing.end());
  return all;
}

// A number is fixed until it has differed. A GPU's kernels move whole runs as long as it has been a multiple of those.
Shape Plans::granules_for(const Outline& outline, std::size_t earlier, const Settings& settings) const {
  const std::int64_t widest = settings.facts().target.family == Family::cpu ? 1 : Runs::usual_width;
  Shape granules(outline.numbers.size());
  for (std::size_t i = 0; i < granules.size(); ++i) {
    const std::int64_t number = outline.numbers[i];
    bool varies = false;
    bool is_whole = number % widest == 0;
    for (const Outline& other : std::span(precedents_).first(earlier)) {
      if (other.form != outline.form || other.numbers.size() != granules.size()) continue;
      varies |= other.numbers[i] != number;
      is_whole &= other.numbers[i] < 2 || other.numbers[i] % widest == 0;
    }
    if (varies && number >= 2) granules[i] = is_whole ? widest : 1;
  }
  return granules;
}

bool Plans::add(const Call& call, const Outline& outline, const Shape& granules, const Settings& settings) {
  auto segment = std::make_unique<Segment>(outline.numbers, granules);
  std::optional<Graph> graph;
  do {
    if (!call.build(graph.emplace(), segment->sizes())) return false;
  } while (segment->eliminate_variables());
  Plan plan = make_plan(*graph, settings, shared);
  Kernels needed = plan.kernels_at(segment->hints());
  if (settings.device != nullptr) load_all(*settings.device, needed);
  kernels.merge(needed);
  entries_.push_front(std::make_shared<Entry>(Entry{outline.form, std::move(segment), std::move(plan)}));
  if (entries_.size() > most_plans) entries_.pop_back();
  return true;
}

std::optional<Plans::Match> Plans::look_up(const Outline& outline) {
  for (auto next = entries_.begin(); next != entries_.end(); ++next) {
    std::optional<Point> point =
        (*next)->form == outline.form ? (*next)->segment->locate(outline.numbers) : std::nullopt;
    if (!point) continue;
    entries_.splice(entries_.begin(), entries_, next);
    return Match{entries_.front(), std::move(*point)};
  }
  return std::nullopt;
}

std::optional<Plans::Match> Plans::find(const Call& call, const Settings& settings) {
  const Outline outline = call.outline();
  if (std::optional<Match> match = look_up(outline)) return match;
  std::vector<std::size_t> candidates(adopted_.rbegin(), adopted_.rend());
  std::ranges::stable_partition(candidates, [&](std::size_t i) { return precedents_[i] == outline; });
  for (const std::size_t i : candidates) {
    const Outline& earlier = precedents_[i];
    if (earlier.form != outline.form || earlier.numbers.size() != outline.numbers.size()) continue;
    const Shape granules = granules_for(earlier, i, settings);
    if (!shares_buckets(earlier.numbers, granules, outline.numbers)) continue;
    if (!add(call, earlier, granules, settings)) return std::nullopt;
    adopted_.erase(i);
    if (std::optional<Match> match = look_up(outline)) return match;
  }
  if (!add(call, outline, granules_for(outline, precedents_.size(), settings), settings)) return std::nullopt;
  if (precedents_.size() < most_plans) precedents_.push_back(outline);
  return Match{entries_.front(), entries_.front()->segment->hints()};
}

}  // namespace bitlathe::graph
