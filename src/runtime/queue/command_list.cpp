#include "runtime/queue/command_list.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::queue {
namespace {

constexpr std::size_t most_scripts = 64;

std::string layout_of(const ArrayView& array) {
  return text("{} of shape {} and strides {} on {}", name_of(array.dtype), bracketed(array.shape),
              bracketed(array.strides), array.device);
}

// With gaps, another array's elements could lie inside its range without being part of it.
bool has_gaps(const ArrayView& array) { return extent_of(array).end - extent_of(array).begin > bytes_of(array); }

// Their numbers, by the end of each recorded array.
std::map<std::uintptr_t, std::size_t> by_address(std::span<const Binding> bindings) {
  std::map<std::uintptr_t, std::size_t> numbers;
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    const auto [first, end] = range_of(bindings[i].recorded);
    if (first == end) continue;
    const auto next = numbers.upper_bound(first);
    if (next != numbers.end() && range_of(bindings[next->second].recorded).first < end)
      throw value_error("binding {} replaces an array a second time", i + 1);
    numbers[end] = i;
  }
  return numbers;
}

std::vector<Dispatch> moved(std::vector<Dispatch> dispatches, std::span<const Binding> bindings) {
  const std::map<std::uintptr_t, std::size_t> numbers = by_address(bindings);
  std::vector<bool> used(bindings.size());
  const auto move = [&](ArrayView& array) {
    const auto next = numbers.upper_bound(range_of(array).first);
    if (next == numbers.end() || !extents_overlap(array, bindings[next->second].recorded)) return;
    const auto& [recorded, replacement] = bindings[next->second];
    const auto [part, whole] = std::pair(range_of(array), range_of(recorded));
    if (part.first < whole.first || part.second > whole.second || (has_gaps(recorded) && part != whole))
      throw value_error("binding {} is only a part of an array that was recorded; bind all of it", next->second + 1);
    array.data = static_cast<std::byte*>(replacement.data) +
                 (static_cast<std::byte*>(array.data) - static_cast<std::byte*>(recorded.data));
    used[next->second] = true;
  };
  for (Dispatch& dispatch : dispatches) std::ranges::for_each(dispatch.arrays, move);
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    if (!used[i] && bytes_of(bindings[i].recorded) > 0)
      throw value_error("binding {} replaces an array that no recorded call uses; the recorded one goes first", i + 1);
  }
  return dispatches;
}

}  // namespace

CommandList::CommandList(Engine& given_engine, std::vector<Dispatch> dispatches)
    : engine(given_engine),
      dispatches_(std::move(dispatches)),
      as_recorded_(std::make_shared<Script>(engine, dispatches_)) {}

std::shared_ptr<const Script> CommandList::script_for(std::span<const Binding> bindings) {
  if (bindings.empty()) return as_recorded_;
  std::vector<Binding> whole;
  std::vector<std::uintptr_t> key;
  for (const Binding& given : bindings) {
    const auto& [recorded, replacement] = whole.emplace_back(
        Binding{checked("a recorded array", given.recorded), checked("its replacement", given.replacement)});
    if (!are_alike(recorded, replacement))
      throw value_error("binding {} replaces {} with {}", whole.size(), layout_of(recorded), layout_of(replacement));
    key.insert(key.end(), {range_of(recorded).first, range_of(recorded).second, range_of(replacement).first});
  }
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(rebound_, [&](const auto& entry) { return entry.first == key; });
  if (found != rebound_.end()) {
    rebound_.splice(rebound_.begin(), rebound_, found);
  } else {
    rebound_.emplace_front(key, std::make_shared<Script>(engine, moved(dispatches_, whole)));
    if (rebound_.size() > most_scripts) rebound_.pop_back();
  }
  return rebound_.front().second;
}

}  // namespace bitlathe::queue
