#include "runtime/queue/command_list.hpp"

#include <algorithm>

#include "support/error.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"

namespace bitlathe::queue {
namespace {

constexpr std::size_t most_scripts = 64;

std::string layout_of(const ArrayView& array) {
  return text("{} of shape {} and strides {} on {}", name_of(array.dtype), bracketed(array.shape),
              bracketed(array.strides), array.device);
}

bool are_alike(const ArrayView& a, const ArrayView& b) {
  if (a.dtype != b.dtype || a.shape != b.shape || a.device != b.device) return false;
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

// With gaps, another array's elements could lie inside its range without being part of it.
bool has_gaps(const ArrayView& array) { return extent_of(array).end - extent_of(array).begin > bytes_of(array); }

std::vector<Dispatch> moved(std::vector<Dispatch> dispatches, std::span<const Binding> bindings) {
  std::vector<bool> used(bindings.size());
  const auto move = [&](ArrayView& array) {
    const ArrayView before = array;
    bool is_bound = false;
    for (std::size_t i = 0; i < bindings.size(); ++i) {
      const auto& [recorded, replacement] = bindings[i];
      if (!extents_overlap(before, recorded)) continue;
      const auto [own, whole] = std::pair(range_of(before), range_of(recorded));
      if (own.first < whole.first || own.second > whole.second || (has_gaps(recorded) && own != whole))
        throw value_error("binding {} is only a part of an array that was recorded; bind all of it", i + 1);
      if (std::exchange(is_bound, true)) throw value_error("binding {} replaces an array a second time", i + 1);
      array.data = static_cast<std::byte*>(replacement.data) +
                   (static_cast<std::byte*>(before.data) - static_cast<std::byte*>(recorded.data));
      used[i] = true;
    }
  };
  for (Dispatch& dispatch : dispatches) std::ranges::for_each(dispatch.arrays, move);
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    if (!used[i] && bytes_of(bindings[i].recorded) > 0)
      throw value_error("binding {} replaces an array that no recorded call uses; the recorded one goes first", i + 1);
  }
  return dispatches;
}

}  // namespace

CommandList::CommandList(Engine& own, std::vector<Dispatch> dispatches)
    : engine(own), dispatches_(std::move(dispatches)), as_recorded_(std::make_shared<Script>(engine, dispatches_)) {}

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
