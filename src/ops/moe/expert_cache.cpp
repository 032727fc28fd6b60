#include "ops/moe/expert_cache.hpp"

#include <algorithm>
#include <numeric>

#include "base/types/array_view.hpp"
#include "ops/requests.hpp"
#include "runtime/arrays.hpp"
#include "runtime/numa.hpp"

namespace bitlathe {
namespace {

// The codes come first, so that in a pool they stay aligned to cache lines.
constexpr std::array of_experts{&PackedWeight::words, &PackedWeight::scale_blocks, &PackedWeight::global_scales,
                                &PackedWeight::int8_scales};

std::vector<ArrayView*> arrays_of(std::span<const std::shared_ptr<PackedWeight>> stacks) {
  std::vector<ArrayView*> arrays;
  for (const auto member : of_experts) {
    for (const std::shared_ptr<PackedWeight>& stack : stacks) arrays.push_back(&(*stack.*member));
  }
  return arrays;
}

// Its arrays still point into the original.
std::shared_ptr<PackedWeight> without_memory(const PackedWeight& original) {
  auto stack = std::make_shared<PackedWeight>(original.shape, original.scheme, *original.device, true);
  stack->upload_descriptions();
  stack->expert_addresses.clear();
  stack->magnitudes = original.magnitudes;
  for (const auto member : of_experts) *stack.*member = original.*member;
  return stack;
}

template <typename Number>
Array uploaded(Device& device, DType dtype, const std::vector<Number>& numbers) {
  Array array = new_array(device, dtype, {std::ssize(numbers)});
  device.upload(array.view.data, numbers.data(), bytes_of(array.view), device.thread_stream());
  return array;
}

}  // namespace

void ExpertCache::offload(std::span<Weight* const> stacks) {
  Layer layer;
  for (const Weight* stack : stacks) layer.stacks.push_back(without_memory(stack->packed()));
  const std::int64_t experts = stacks[0]->shape()[0];
  const std::vector<ArrayView*> arrays = arrays_of(layer.stacks);
  std::vector<std::int64_t> sizes;
  for (const ArrayView* array : arrays) sizes.push_back(bytes_of(*array) / experts);
  Pool& pool = pools_[sizes];
  pool.expert_size = std::reduce(sizes.begin(), sizes.end());

  const MemoryNear near(device_->sysfs_folder());
  layer.host = device_->allocate_pinned(experts * pool.expert_size);
  auto* next = static_cast<std::byte*>(layer.host.get());
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    for (std::size_t i = 0; i < arrays.size(); next += sizes[i++]) {
      const std::byte* from = static_cast<std::byte*>(arrays[i]->data) + expert * sizes[i];
      if (sizes[i] > 0) device_->queue_download(next, from, sizes[i], device_->thread_stream());
    }
  }
  device_->synchronize(device_->thread_stream());

  for (std::size_t i = 0; i < stacks.size(); ++i) {
    *stacks[i] = Weight(layer.stacks[i]);
    layers_[layer.stacks[i].get()] = {&pool, std::ssize(pool.layers)};
  }
  pool.layers.push_back(std::move(layer));
}

std::int64_t ExpertCache::least_room() const {
  std::int64_t size = 0;
  for (const auto& [sizes, pool] : pools_) size += pool.experts() * pool.expert_size;
  return size;
}

// Each pool gets slots for one whole layer, and the same share of its other experts.
void ExpertCache::allocate(std::int64_t room) {
  room -= least_room();
  std::int64_t others = 0;  // bytes
  for (const auto& [sizes, pool] : pools_) others += (pool.all_experts() - pool.experts()) * pool.expert_size;
  const double share = room >= others ? 1 : static_cast<double>(room) / static_cast<double>(others);
  for (auto& [sizes, pool] : pools_) {
    const auto more = static_cast<std::int64_t>(share * static_cast<double>(pool.all_experts() - pool.experts()));
    allocate(pool, sizes, pool.experts() + more);
  }
}

void ExpertCache::allocate(Pool& pool, std::span<const std::int64_t> sizes, std::int64_t slots) {
  std::vector<std::int32_t> ends;
  for (const std::int64_t size : sizes)
    ends.push_back((ends.empty() ? 0 : ends.back()) + static_cast<std::int32_t>(size / 4));
  pool.memory = new_array(*device_, DType::uint32, {slots * pool.expert_size / 4});
  pool.ends = uploaded(*device_, DType::int32, ends);
  pool.slots = uploaded(*device_, DType::int32, std::vector<std::int32_t>(pool.all_experts(), -1));
  pool.odds = uploaded(*device_, DType::float32, std::vector<float>(pool.all_experts()));
  pool.owners = uploaded(*device_, DType::int32, std::vector<std::int32_t>(slots, -1));
  pool.fetched = uploaded(*device_, DType::int64, std::vector<std::int64_t>(1));

  for (std::int64_t first = 0; const Layer& layer : pool.layers) {
    auto* next = static_cast<std::byte*>(pool.memory.view.data);
    for (ArrayView* array : arrays_of(layer.stacks)) {
      std::tie(array->data, array->shape[0]) = std::pair(next, array->shape[0] / pool.experts() * slots);
      next += bytes_of(*array);
    }
    for (const std::shared_ptr<PackedWeight>& stack : layer.stacks)
      stack->slots = slice(pool.slots.view, first, pool.experts());
    first += pool.experts();
  }
}

void ExpertCache::add_fetch(LaunchList& list, const Weight& stack, const ArrayView& ids,
                            const std::optional<ArrayView>& positions) const {
  const auto [pool, layer] = layers_.at(&stack.packed());
  const std::int64_t experts = pool->experts();
  LaunchList both;
  const ArrayView misses = both.workspace(DType::int32, {1 + experts, 4});
  const ArrayView host =
      view_on(*device_, pool->layers[layer].host.get(), DType::uint32, {experts, pool->expert_size / 4});
  both.add(lazy(assign_slots_request()), ids, positions, pool->slots.view, pool->odds.view, pool->owners.view, misses,
           pool->fetched.view, layer * experts, experts);
  both.add(lazy(fetch_experts_request()), host, pool->memory.view, pool->ends.view, misses,
           std::int64_t{device_->facts.processors});
  list.append(std::move(both));
}

std::int64_t ExpertCache::fetched_bytes() const {
  std::int64_t total = 0;
  for (const auto& [sizes, pool] : pools_) {
    std::int64_t count = 0;
    device_->download(&count, pool.fetched.view.data, sizeof(count), device_->thread_stream());
    total += count * pool.expert_size;
  }
  return total;
}

Kernels ExpertCache::kernels() { return {lazy(assign_slots_request()), lazy(fetch_experts_request())}; }

}  // namespace bitlathe
