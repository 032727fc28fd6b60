#include "runtime/graph_cache.hpp"

#include <algorithm>

namespace bitlathe {
namespace {

constexpr std::size_t most_entries = 16;

bool can_replace(const std::shared_ptr<BoundList>& list, const std::shared_ptr<BoundList>& earlier) {
  if (list == earlier) return true;
  bool is_alike = list->is_fixed() && list->size() == earlier->size();
  for (std::size_t i = 0; is_alike && i < list->size(); ++i)
    is_alike = (*list)[i].executable == (*earlier)[i].executable;
  return is_alike;
}

std::unique_ptr<KernelGraph> graph_of(Device& device, GraphCache::Lists lists) {
  std::vector<BoundLaunch*> launches;
  for (const auto& list : lists) {
    for (std::size_t i = 0; i < list->size(); ++i) launches.push_back(&(*list)[i]);
  }
  return device.graph_of(launches);
}

}  // namespace

void GraphCache::Entry::update(Lists others) {
  for (std::size_t number = 0, first_node = 0; number < others.size(); first_node += others[number++]->size()) {
    BoundList& list = *others[number];
    if (&list == lists[number].get() && list.revision() == revisions[number]) continue;
    for (std::size_t i = 0; graph && i < list.size(); ++i) graph->update(first_node + i, list[i]);
    lists[number] = others[number];
    revisions[number] = list.revision();
  }
}

void GraphCache::run(Device& device, Lists lists, Stream stream) {
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return std::ranges::equal(lists, entry.lists, can_replace); });
  if (found == entries_.end()) {
    for (const auto& list : lists) (*list)(stream);
    if (std::ranges::all_of(lists, &BoundList::is_fixed)) entries_.push_front({{lists.begin(), lists.end()}});
    if (entries_.size() > most_entries) entries_.pop_back();
    return;
  }
  Entry entry = std::move(*found);  // so that a graph which is updated only in part is dropped
  entries_.erase(found);
  entry.update(lists);
  if (!entry.graph) entry.graph = graph_of(device, lists);
  entry.graph->start(stream);
  entries_.push_front(std::move(entry));
}

}  // namespace bitlathe
