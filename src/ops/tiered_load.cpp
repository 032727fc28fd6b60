#include "ops/tiered_load.hpp"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>

#include "formats/model.hpp"
#include "formats/origin.hpp"
#include "ops/checkpoints.hpp"
#include "ops/residence.hpp"
#include "runtime/cache.hpp"
#include "support/environment.hpp"
#include "support/error.hpp"
#include "types/array_view.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t no_limit = std::numeric_limits<std::int64_t>::max();

using NamedEntry = formats::Entries::value_type;

std::string disk_folder() {
  const std::optional<std::filesystem::path> folder = cache_folder();
  if (!folder) throw system_error("there is no folder to keep weights in; set BITLATHE_CACHE_DIR, or disk_limit=0");
  std::error_code reported_on_use;
  create_directories(*folder, reported_on_use);
  return *folder;
}

tiers::Store::Budget budget_for(const LoadLimits& limits, const formats::Entries& entries, const Device& device) {
  for (const auto& limit : {limits.memory, limits.host, limits.disk}) {
    if (limit.value_or(0) < 0) throw value_error("a limit is {} bytes, but cannot be negative", *limit);
  }
  const std::int64_t half_of_ram = sysconf(_SC_PHYS_PAGES) / 2 * getpagesize();
  tiers::Store::Budget budget{.memory = limits.memory.value_or(no_limit),
                              .host = limits.host.value_or(device.facts.memory == "cpu" ? 0 : half_of_ram),
                              .disk = limits.disk.value_or(no_limit)};
  for (const auto& [name, entry] : entries) {
    (entry.open ? budget.total : budget.arrays) += entry.open ? entry.stored_size() : bytes_of(entry.array.view);
    if (entry.open)
      budget.largest = std::max(budget.largest, entry.stored_size() / std::max<std::int64_t>(entry.experts, 1));
  }
  return budget;
}

// "layers.2" comes before "layers.10", as it will in use.
std::vector<const NamedEntry*> in_expected_order(const formats::Entries& entries) {
  std::vector<const NamedEntry*> order;
  for (const NamedEntry& named : entries) order.push_back(&named);
  std::ranges::sort(order,
                    [](const auto* a, const auto* b) { return strverscmp(a->first.c_str(), b->first.c_str()) < 0; });
  return order;
}

std::shared_ptr<PackedWeight> load_weight(tiers::Store& store, Device& device,
                                          const std::shared_ptr<formats::Origin>& origin, const NamedEntry& named,
                                          bool by_expert) {
  const auto entry_of = [whole = named.second, by_expert](std::int64_t block) {
    return by_expert ? whole.expert(block) : whole;
  };
  const std::string& name = named.first;
  std::shared_ptr<PackedWeight> weight;
  std::vector<std::string> digests;
  origin->visit(named.second, [&] {
    weight = (by_expert ? stored_apart : stored_whole)(store, name, device, open_weight(name, named.second));
    for (std::int64_t block = 0; block < std::ssize(weight->blocks); ++block)
      digests.push_back(digest_of(entry_of(block)));
  });
  weight->refill = [origin, name, entry_of, digests, &own = *weight](std::int64_t block) {
    const formats::Entry entry = entry_of(block);
    origin->revisit(name, entry, digests[block],
                    [&] { own.fill(in_scheme(open_weight(name, entry), own.scheme), block); });
  };
  return weight;
}

Tensors load_in_tiers(const TieredLoad& order, Device& device) {
  formats::Checkpoint checkpoint = formats::open_checkpoint(order.path);
  const auto origin = std::make_shared<formats::Origin>(checkpoint.files, order.mirror);
  if (order.config != nullptr) *order.config = as_model(checkpoint, origin.get());
  const auto store =
      std::make_shared<tiers::Store>(device, budget_for(order.limits, checkpoint.entries, device), disk_folder);

  Tensors tensors;
  std::vector<std::shared_ptr<PackedWeight>> weights;
  for (const NamedEntry* named : in_expected_order(checkpoint.entries)) {
    const auto& [name, entry] = *named;
    if (!entry.open) {
      origin->visit(entry, [&] { tensors.emplace(name, array_on(device, entry.array.view)); });
      continue;
    }
    weights.push_back(load_weight(*store, device, origin, *named, order.limits.memory && entry.experts > 0));
    tensors.emplace(name, Weight(weights.back()));
    malloc_trim(0);  // what packing has freed lies between the weights that stay
  }
  if (order.mirror) order.mirror->check_unchanged();
  if (!store->settle()) {
    for (const std::shared_ptr<PackedWeight>& weight : weights) take_back(*weight);
  }
  return tensors;
}

}  // namespace

std::int64_t size_named(std::string_view name, std::string_view given) {
  constexpr std::string_view prefixes = "kmgt";
  std::istringstream words(normalized(given));
  double number = -1;
  std::string unit;
  std::string rest;
  const bool is_number = static_cast<bool>(words >> number);
  words >> unit >> rest;
  const std::size_t prefix = unit.empty() ? std::string::npos : prefixes.find(unit[0]);
  if (prefix != std::string::npos) {
    unit.erase(0, 1);
    number *= std::pow(unit.starts_with('i') ? 1024 : 1000, prefix + 1);
    if (unit.starts_with('i')) unit.erase(0, 1);
  }
  if (!is_number || number < 0 || !(unit.empty() || unit == "b") || !rest.empty())
    throw value_error("{} is '{}', but must be a number of bytes, or a size such as '256MB' or '1.5GiB'", name, given);
  return static_cast<std::int64_t>(std::min(number, 0x1p62));
}

Tensors load(const TieredLoad& order, Device& device) try {
  return load_in_tiers(order, device);
} catch (const Error& error) {
  throw Error(error.kind(), order.mirror ? order.mirror->translated(error.what()) : error.what());
}

Tensors load(const std::filesystem::path& path, std::string_view device, const LoadLimits& limits) {
  return load(TieredLoad{path, limits}, device_named(device));
}

}  // namespace bitlathe
