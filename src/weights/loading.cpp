#include "weights/loading.hpp"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <mutex>
#include <utility>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/model.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/cache.hpp"
#include "weights/residency.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t no_limit = std::numeric_limits<std::int64_t>::max();

using NamedEntry = checkpoints::Entries::value_type;

std::string disk_folder() {
  const std::optional<std::filesystem::path> folder = cache_folder();
  if (!folder) throw system_error("there is no folder to keep weights in; set BITLATHE_CACHE_DIR, or disk_limit=0");
  create_private_folder(*folder);
  return *folder;
}

tiers::Store::Budget budget_for(const LoadLimits& limits, const checkpoints::Entries& entries, const Device& device) {
  tiers::Store::Budget budget = store_budget(limits, device);
  for (const auto& [name, entry] : entries) {
    // A file holds a little that a packed weight does not. If the guess is too low, the store finds that out in time.
    const std::int64_t size = entry.open ? entry.stored_size() - entry.stored_size() / 64 : bytes_of(entry.array.view);
    (entry.open ? budget.total : budget.arrays) += size;
    if (entry.open) budget.largest = std::max(budget.largest, size / std::max<std::int64_t>(entry.experts, 1));
  }
  return budget;
}

// "layers.2" comes before "layers.10", as it will in use.
std::vector<const NamedEntry*> in_expected_order(const checkpoints::Entries& entries) {
  std::vector<const NamedEntry*> order;
  for (const NamedEntry& named : entries) order.push_back(&named);
  std::ranges::sort(order,
                    [](const auto* a, const auto* b) { return strverscmp(a->first.c_str(), b->first.c_str()) < 0; });
  return order;
}

// One that lies whole in a local file is read straight into place, or for a GPU a run at a time.
Array array_on(Device& device, const checkpoints::Entry& entry) {
  constexpr std::int64_t run = 4 << 20;
  const ArrayView& view = entry.array.view;
  const std::span bytes(static_cast<const std::byte*>(view.data), bytes_of(view));
  const bool is_direct =
      entry.stored.size() == 1 && entry.stored[0].bytes.data() == bytes.data() && entry.stored[0].image->is_local();
  const Array opened = is_direct ? Array{} : open_array(entry);
  Array array = new_array(device, view.dtype, view.shape);
  cpu::parallel_for(ceil_div(std::ssize(bytes), run), [&](std::int64_t i) {
    std::span part = bytes.subspan(i * run, std::min(run, std::ssize(bytes) - i * run));
    std::byte* to = static_cast<std::byte*>(array.view.data) + i * run;
    if (is_direct && device.facts.target.family == Family::cpu) return entry.stored[0].image->read(part, to);
    std::vector<std::byte> copy(is_direct ? part.size() : 0);
    if (is_direct) entry.stored[0].image->read(std::exchange(part, copy), copy.data());
    device.upload(to, part.data(), std::ssize(part), device.thread_stream());
  });
  return array;
}

// Threads take whole tensors, except for those so large that one thread would hold up the rest.
Tensors load_whole(const checkpoints::Entries& entries, Device& device) {
  Tensors tensors;
  std::mutex mutex;
  const auto load_one = [&](const std::string& name, const checkpoints::Entry& entry) {
    using Tensor = Tensors::mapped_type;
    Tensor tensor = entry.open ? Tensor(packed_on(device, open_weight(name, entry))) : Tensor(array_on(device, entry));
    const std::scoped_lock lock(mutex);
    tensors.emplace(name, std::move(tensor));
  };
  std::int64_t total = 0;
  for (const auto& [name, entry] : entries) total += entry.stored_size();
  std::vector<const checkpoints::Entries::value_type*> small;
  for (const auto& pair : entries) {
    if (pair.second.stored_size() > total / cpu::thread_count() / 4) {
      load_one(pair.first, pair.second);
    } else {
      small.push_back(&pair);
    }
  }
  cpu::parallel_for(std::ssize(small), [&](std::int64_t i) { load_one(small[i]->first, small[i]->second); });
  return tensors;
}

std::shared_ptr<PackedWeight> load_weight(tiers::Store& store, Device& device, const NamedEntry& named, bool by_expert,
                                          const std::string& shown_file) {
  const auto entry_of = [whole = named.second, by_expert](std::int64_t block) {
    return by_expert ? whole.expert(block) : whole;
  };
  const std::string& name = named.first;
  const WeightSource source = open_weight(name, named.second);
  std::shared_ptr<PackedWeight> weight = (by_expert ? stored_apart : stored_whole)(store, name, device, source);
  std::vector<std::string> digests;
  for (std::int64_t block = 0; block < std::ssize(weight->blocks); ++block)
    digests.push_back(digest_of(entry_of(block)));
  weight->refill = [name, shown_file, entry_of, digests, &target = *weight](std::int64_t block) {
    const checkpoints::Entry entry = entry_of(block);
    const WeightSource again = open_weight(name, entry);
    if (digest_of(entry) != digests[block])
      throw system_error("'{}' has changed since it was opened, in '{}'; load it again", shown_file, name);
    target.fill(in_scheme(again, target.scheme), block);
  };
  return weight;
}

// One tensor at a time.
Tensors load_in_tiers(const checkpoints::Entries& entries, const LoadRequest& request, Device& device) {
  const auto store = new_store(device, budget_for(request.limits, entries, device));
  Tensors tensors;
  std::vector<std::shared_ptr<PackedWeight>> weights;
  for (const NamedEntry* named : in_expected_order(entries)) {
    const auto& [name, entry] = *named;
    if (!entry.open) {
      tensors.emplace(name, array_on(device, entry));
      continue;
    }
    weights.push_back(load_weight(*store, device, *named, request.limits.memory && entry.experts > 0,
                                  request.mirror ? request.mirror->translated(entry.file) : entry.file));
    tensors.emplace(name, Weight(weights.back()));
    malloc_trim(0);  // what packing has freed lies between the weights that stay
  }
  if (request.mirror) request.mirror->check_unchanged();
  if (!store->settle()) {
    for (const std::shared_ptr<PackedWeight>& weight : weights) take_back(*weight);
  }
  return tensors;
}

}  // namespace

std::int64_t half_of_ram() { return sysconf(_SC_PHYS_PAGES) / 2 * getpagesize(); }

tiers::Store::Budget store_budget(const LoadLimits& limits, const Device& device) {
  for (const auto& limit : {limits.memory, limits.host, limits.disk}) {
    if (limit.value_or(0) < 0) throw value_error("a limit is {} bytes, but cannot be negative", *limit);
  }
  return {.memory = limits.memory.value_or(no_limit),
          .host = limits.host.value_or(device.facts.memory == "cpu" ? 0 : half_of_ram()),
          .disk = limits.disk.value_or(no_limit)};
}

std::shared_ptr<tiers::Store> new_store(Device& device, const tiers::Store::Budget& budget) {
  return std::make_shared<tiers::Store>(device, budget, disk_folder);
}

Tensors load(const LoadRequest& request, Device& device) try {
  checkpoints::Checkpoint checkpoint = checkpoints::open_checkpoint(request.path, request.audit, request.mirror);
  if (request.config != nullptr) *request.config = as_model(checkpoint, request.audit);
  const auto& [memory, host, disk] = request.limits;
  return memory || host || disk || request.mirror ? load_in_tiers(checkpoint.entries, request, device)
                                                  : load_whole(checkpoint.entries, device);
} catch (const Error& error) {
  throw Error(error.kind(), request.mirror ? request.mirror->translated(error.what()) : error.what());
}

Tensors load(const std::filesystem::path& path, std::string_view device, const LoadLimits& limits,
             const std::vector<std::string>& ignore) {
  return load(LoadRequest{path, limits, checkpoints::Audit(ignore)}, device_named(device));
}

}  // namespace bitlathe
