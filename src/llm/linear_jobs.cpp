#include "llm/linear_jobs.hpp"

#include <malloc.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "weights/loading.hpp"
#include "weights/residency.hpp"

namespace bitlathe::llm {
namespace {

void check_fits(std::int64_t size, Device& device) {
  if (const std::int64_t free = device.free_memory(); size > free) {
    throw system_error(
        "the model's weights take {} MB, but {} has {} MB free; take a smaller model or a file with fewer bits, pass "
        "weights=\"int4\" for one in floats, offload some with a lower memory_limit, or choose another device",
        size / 1'000'000, device.facts.name, free / 1'000'000);
  }
}

}  // namespace

void LinearJobs::add(Linear& target, LinearSource source) {
  source.format = options_->weights;
  add_kept(target, std::move(source));
  jobs_.back().may_move = true;
}

void LinearJobs::add_experts(Mlp& stacks, LinearSource gate_up, LinearSource down) {
  add(stacks.gate_up, std::move(gate_up));
  add(stacks.down, std::move(down));
  expert_jobs_.emplace_back(jobs_.end() - 2, jobs_.end());
}

void LinearJobs::add_kept(Linear& target, LinearSource source) {
  const std::int64_t size = tensors_->packed_size(source);
  jobs_.push_back({&target, std::move(source), size, false, layer_});
  total_ += size;
}

std::int64_t LinearJobs::size_of(std::span<const Job> jobs) {
  return std::transform_reduce(jobs.begin(), jobs.end(), std::int64_t{0}, std::plus(), std::mem_fn(&Job::size));
}

std::vector<LinearJobs::Job> LinearJobs::dense_jobs() const {
  std::vector<Job> dense = jobs_;
  std::erase_if(dense, [](const Job& job) { return job.source.experts > 0; });
  return dense;
}

void LinearJobs::load_one(const Job& job, tiers::Store* store) {
  *job.target = tensors_->linear(job.source, store);
  done_ += job.size;
  if (options_->progress && std::this_thread::get_id() == caller_)
    options_->progress(std::min(done_.load(), total_), total_);
}

// The largest come first, so that their bytes from the file are gone before memory fills. Threads take whole matrices,
// except for those so large that one thread would hold up the rest.
std::vector<Weight*> LinearJobs::load_resident(std::vector<Job> jobs) {
  std::ranges::stable_sort(jobs, std::greater(), &Job::size);
  const std::int64_t most = size_of(jobs) / cpu::thread_count() / 4;
  const auto large = std::ranges::count_if(jobs, [&](const Job& job) { return job.size > most; });
  for (const Job& job : std::span(jobs).first(large)) load_one(job, nullptr);
  cpu::parallel_for(std::ssize(jobs) - large, [&](std::int64_t i) { load_one(jobs[large + i], nullptr); });
  std::vector<Weight*> weights;
  for (const Job& job : jobs) {
    for (Linear::Part& part : job.target->parts) weights.push_back(&part.weight);
  }
  return weights;
}

// Null unless the experts fit in pinned RAM, and the card has room for all else and for a layer of each kind. The sizes
// are only estimates until the weights are packed.
std::unique_ptr<ExpertCache> LinearJobs::load_with_cache(Device& device, std::int64_t limit) {
  if (device.facts.target.family != Family::cuda || expert_jobs_.empty()) return nullptr;
  const std::vector<Job> dense = dense_jobs();
  std::set<std::int64_t> kinds;
  for (const std::vector<Job>& layer : expert_jobs_) kinds.insert(size_of(layer));
  const auto give_up = [&](const std::string& cause) {
    warn(text("the card cannot keep a cache of the experts, so decoding will be many times slower: {}", cause));
    for (const Job& job : jobs_) *job.target = {};
    return nullptr;
  };
  const auto short_of = [&](std::int64_t least) {
    return give_up(text("memory_limit is {} bytes, and that takes {} or more", limit, least));
  };
  const std::int64_t pinned = total_ - size_of(dense);
  if (pinned > std::min(half_of_ram(), device_named("cpu").free_memory()))
    return give_up(text("their {} MB must be free in RAM, and at most half of it", pinned / 1'000'000));
  if (const std::int64_t least = std::reduce(kinds.begin(), kinds.end(), size_of(dense)); least > limit)
    return short_of(least);

  std::int64_t resident = 0;
  for (const Weight* weight : load_resident(dense)) resident += weight->nbytes();
  auto cache = std::make_unique<ExpertCache>(device);
  for (const std::vector<Job>& layer : expert_jobs_) {
    cache->offload(load_resident(layer));
    if (resident + cache->least_room() > limit) return short_of(resident + cache->least_room());
  }
  cache->allocate(limit - resident);
  return cache;
}

// Every token reads what is no expert, so that stays resident if it leaves the experts a tenth of the limit.
void LinearJobs::load_in_tiers(Device& device, std::int64_t limit) {
  const std::int64_t dense = size_of(dense_jobs());
  tiers::Store::Budget budget = store_budget({.memory = limit}, device);
  for (Job& job : jobs_) {
    job.may_move = job.may_move && (job.source.experts > 0 || dense > limit - limit / 10);
    (job.may_move ? budget.total : budget.arrays) += job.size;
    if (job.may_move)
      budget.largest = std::max(budget.largest, job.size / std::max<std::int64_t>(job.source.experts, 1));
  }
  if (budget.arrays + budget.largest > limit) {
    throw value_error(
        "memory_limit is {} bytes, but must be at least {}: the embedding, the head and any routers stay resident, and "
        "one more weight needs room",
        limit, budget.arrays + budget.largest);
  }
  const std::shared_ptr<tiers::Store> store = new_store(device, budget);
  for (const Job& job : jobs_) {
    load_one(job, job.may_move ? store.get() : nullptr);
    malloc_trim(0);  // what packing has freed lies between the weights that stay
  }
  if (store->settle()) return;
  for (const std::shared_ptr<PackedWeight>& weight : tensors_->stored()) take_back(*weight);
}

std::unique_ptr<ExpertCache> LinearJobs::load(Device* device) {
  const std::int64_t limit = options_->memory_limit.value_or(total_);
  if (device != nullptr) check_fits(std::min(total_, limit), *device);
  std::unique_ptr<ExpertCache> cache;
  if (device == nullptr || limit >= total_) {
    load_resident(jobs_);
  } else if (cache = load_with_cache(*device, limit); !cache) {
    load_in_tiers(*device, limit);
  }
  if (options_->progress) options_->progress(total_, total_);
  malloc_trim(0);
  return cache;
}

}  // namespace bitlathe::llm
